"""The oracles against torch's own operators and sums done by hand; the inputs against a digest."""

import hashlib
import math
import random

import pytest
import torch
from torch.nn.functional import conv1d, scaled_dot_product_attention, silu

from infercts import Scope
from infercts.harness.cases.checks import Mismatch, assert_within
from infercts.targets import target_named
from reference import mxfp4
from reference.attention import attention
from reference.sconv import convolution, sequence_metadata
from reference.selection import misselection
from suite.attention.operations import ATTENTION
from suite.common.batching import int32
from suite.common.case import Context
from suite.common.drawing import Draws
from suite.indexer.operations import K_STORE, LOGITS
from suite.sconv.operations import SCONV

pytestmark = pytest.mark.selftest


def test_attention_equals_torchs():
    draws = Draws(0)
    q, k, v = draws.normal(3, 6, 32), draws.normal(9, 2, 32), draws.normal(9, 2, 40)
    band = torch.ones(9, 9, dtype=torch.bool).tril().triu(-3)[-3:]
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    want = scaled_dot_product_attention(*by_head, band, scale=0.3, enable_gqa=True)
    got, _ = attention(q, k, v, torch.bfloat16, 0.3, window=4)
    torch.testing.assert_close(got, want.transpose(0, 1), rtol=1e-12, atol=1e-12)


def test_chunked_attention_is_that_of_each_chunk_alone():
    draws = Draws(0)
    q, k, v = draws.normal(6, 2, 8), draws.normal(11, 1, 8), draws.normal(11, 1, 8)
    got, _ = attention(q, k, v, torch.bfloat16, 0.3, chunk=4)
    second, _ = attention(q[:3], k[4:8], v[4:8], torch.bfloat16, 0.3)
    third, _ = attention(q[3:], k[8:], v[8:], torch.bfloat16, 0.3)
    torch.testing.assert_close(got, torch.cat([second, third]), rtol=1e-12, atol=1e-12)


def test_sink_is_neither_scaled_nor_capped():
    one = torch.ones(1, 1, 1, dtype=torch.float64)
    got, _ = attention(8 * one, one, one, torch.float16, 0.5, softcap=2.0, sinks=3 * one[0, 0])
    weight = math.exp(2 * math.tanh(8 * 0.5 / 2))
    assert got.item() == pytest.approx(weight / (weight + math.exp(3)), rel=1e-12)


def test_convolution_equals_torchs():
    x, weight = Draws(0).normal(9, 5), Draws(1).normal(5, 4)
    linear = conv1d(x.T, weight[:, None], padding=3, groups=5)[:, :9].T
    got, _ = convolution(x, weight, torch.bfloat16, silu=True, residual=True)
    torch.testing.assert_close(got, silu(linear) + x, rtol=1e-12, atol=1e-12)


def test_metadata_passes_over_empty_requests():
    seq_idx, query_start = sequence_metadata(int32([0, 0, 2, 2, 3, 3]), 4)
    assert (seq_idx.tolist(), query_start.tolist()) == ([1, 1, 3, 0], [0, 0, 2, 0])


def test_fp4_ties_go_to_even_and_the_scale_rounds_up():
    x = torch.zeros(2, 32, dtype=torch.float64)
    x[0, :8], x[1, 0] = torch.tensor([6, 0.25, 0.75, -1.25, 1.75, 2.5, 3.5, 5]), 6.5
    values, scales = mxfp4.quantize(x)
    assert scales.tolist() == [[127], [128]]
    assert values[0, :4].tolist() == [0x07, 0xA2, 0x44, 0x66]
    assert mxfp4.dequantize(values, scales)[:, :4].tolist() == [[6, 0, 1, -1], [6, 0, 0, 0]]


@pytest.mark.parametrize(("heads", "n"), [(32, 32), (16, 16)])
def test_preshuffled_bytes_lie_where_the_manual_says(heads, n):
    values, scales = torch.arange(64 * 64).view(1, 64, 64), -torch.arange(64 * 4).view(1, 64, 4)
    page, lanes = mxfp4.preshuffled_pages(values, scales, heads).flatten(), 64 // n
    e, b, s, run = torch.arange(64)[:, None], torch.arange(64), torch.arange(4), 4 // lanes
    assert torch.equal(page[e // n * 64 * n + b // 16 * 16 * n + e % n * 16 + b % 16], values[0])
    at = 64 * 64 + e // n * 4 * n + s % lanes * n * run + e % n * run + s // lanes
    assert torch.equal(page[at], scales[0])


@pytest.mark.parametrize(
    ("picked", "wrong"),
    [
        ([0, 2, 3], None),
        ([4, 0, 2], None),
        ([0, 3, 4], "2 is left out"),
        ([0, 2, 2], "selected twice"),
        ([0, 2, 5], "cannot select"),
        ([0, 2, -1], "3 indices must come"),
    ],
)
def test_any_tie_break_passes_and_nothing_else(picked, wrong):
    scores = torch.tensor([[9, 0, 1 + 2**-23, 1, 1, 99]])
    found = misselection(scores, torch.arange(6)[None] < 5, int32([picked]))
    assert found is None if wrong is None else wrong in found[1]


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.11])
def test_no_wrong_value_is_within_a_bound(wrong):
    want, bound = torch.ones(2).double(), torch.tensor([0, 0.1]).double()
    assert assert_within("x", torch.tensor([1, 1.05]), want, bound) == pytest.approx(0.5)
    with pytest.raises(Mismatch, match=r"x\[1\]"):
        assert_within("x", torch.tensor([1, wrong]), want, bound)


def drawn_problem(operation, choose, seed):
    context = Context(None, Scope(), target_named("sm120"))
    return operation.problem(operation.draw(choose, context), seed, context)


def attention_inputs(choose, seed):
    problem = drawn_problem(ATTENTION, choose, seed)
    return *problem.q, *problem.k, *problem.v


def convolution_inputs(choose, seed):
    problem = drawn_problem(SCONV, choose, seed)
    return problem.weight, *problem.inputs


def indexer_inputs(choose, seed):
    (layer,), keys = (
        drawn_problem(LOGITS, choose, seed).layers,
        drawn_problem(K_STORE, choose, seed),
    )
    return *layer.queries[0], *layer.keys[0], keys.x, keys.values


@pytest.mark.parametrize(
    ("inputs", "seeds", "pinned"),
    [
        (attention_inputs, 10, "89c8e2fcc3f1b960"),
        (convolution_inputs, 10, "5afd041e322bdafe"),
        (indexer_inputs, 6, "c9c5d1d25f90c3e1"),
    ],
)
def test_inputs_are_the_same_on_every_machine(inputs, seeds, pinned):
    """A deliberate change to a generator changes its digest; nothing else may."""
    digest = hashlib.sha256()
    for seed in range(seeds):
        for tensor in inputs(random.Random(seed).choice, seed):
            digest.update(tensor.view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest()[:16] == pinned
