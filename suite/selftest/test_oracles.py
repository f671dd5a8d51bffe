"""The oracles against torch's own operators and sums done by hand; the inputs against a digest."""

import hashlib
import math
import random

import pytest
import torch
from torch.nn.functional import conv1d, scaled_dot_product_attention, silu

from infercts import Scope
from infercts.harness.checks import Mismatch, assert_within
from reference.attention import attention
from reference.sconv import convolution, sequence_metadata
from suite.attention.case import draw_case
from suite.attention.problem import Problem
from suite.batching import int32
from suite.drawing import Draws

pytestmark = pytest.mark.selftest


def test_attention_equals_torchs():
    draws = Draws(0)
    q, k, v = draws.normal(3, 6, 32), draws.normal(9, 2, 32), draws.normal(9, 2, 40)
    band = torch.ones(9, 9, dtype=torch.bool).tril().triu(-3)[-3:]
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    want = scaled_dot_product_attention(*by_head, band, scale=0.3, enable_gqa=True)
    got, _ = attention(q, k, v, torch.bfloat16, 0.3, window=4)
    torch.testing.assert_close(got, want.transpose(0, 1), rtol=1e-12, atol=1e-12)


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


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.11])
def test_no_wrong_value_is_within_a_bound(wrong):
    want, bound = torch.ones(2).double(), torch.tensor([0, 0.1]).double()
    assert assert_within("x", torch.tensor([1, 1.05]), want, bound) == pytest.approx(0.5)
    with pytest.raises(Mismatch, match=r"x\[1\]"):
        assert_within("x", torch.tensor([1, wrong]), want, bound)


def test_inputs_are_the_same_on_every_machine():
    """A deliberate change to a generator changes this digest; nothing else may."""
    digest = hashlib.sha256()
    for seed in range(10):
        problem = Problem(draw_case(random.Random(seed).choice, Scope()), seed, "e4m3fn")
        for tensor in *problem.q, *problem.k, *problem.v:
            digest.update(tensor.view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest()[:16] == "89c8e2fcc3f1b960"
