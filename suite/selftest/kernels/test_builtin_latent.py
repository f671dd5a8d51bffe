"""What the builtin latent kernels promise beyond the contract."""

import pytest
import torch

from infercts import AttentionBatch, Keys, Planning, Scoring
from infercts.backends import plain
from infercts.harness.cases.machine import this_machine
from infercts.kernels.latent.tiles import divisor
from infercts.targets import target_named
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.latent.case import DenseCase, SparseCase
from suite.latent.operations import DENSE, SPARSE
from suite.naming import named
from suite.selftest.kernels.test_builtin import call, ints, zeros

pytestmark = pytest.mark.selftest


@pytest.fixture
def builtin(rig_with):
    return rig_with("builtin").backend


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


def keys(format="v4", cache=None, slots=None):
    cache = zeros(3, 2, 584, dtype=torch.uint8) if cache is None else cache
    return Keys(cache, format, ints(2, 64) if slots is None else slots, ints(2))


def dense_arguments():
    batch = AttentionBatch(ints(3), ints(2), ints(2, 2), 1, 32)
    tensors = {"q": zeros(2, 4, 576), "cache": zeros(3, 16, 576), "out": zeros(2, 4, 512)}
    return tensors | {"lse": None, "batch": batch, "scoring": Scoring(0.1), "step": None}


def sparse_arguments():
    tensors = {"q": zeros(2, 4, 512), "sources": [keys()], "out": zeros(2, 4, 512), "lse": None}
    return tensors | {"scoring": Scoring(0.1), "step": None}


def merge_arguments():
    names = "a", "a_lse", "b", "b_lse", "out", "lse"
    return {name: floats(2, 4) if "lse" in name else zeros(2, 4, 8) for name in names}


def planning(splits=None):
    return Planning(target_named("sm120"), lambda shape, dtype: zeros(*shape, dtype=dtype), splits)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"q": zeros(2, 4, 128)}, "576 or 512 columns, not 128"),
        (lambda: {"q": zeros(2, 0, 576)}, "q has no heads"),
        (lambda: {"cache": zeros(3, 16, 1, 576)}, r"cache must have shape \[pages"),
        (lambda: {"cache": zeros(3, 16, 512)}, "cache has key size = 512, but q has 576"),
        (lambda: {"cache": zeros(3, 0, 576)}, "pages of no entries"),
        (lambda: {"out": zeros(2, 4, 576)}, "out must have 512 columns, not 576"),
        (lambda: {"lse": floats(4, 2)}, "lse has tokens = 4, but q has 2"),
        (lambda: {"lse": floats(2, 4), "sinks": floats(4)}, "lse is not defined with sinks"),
        (lambda: {"query_start_loc": ints(2)}, "must have 3 elements, not 2"),
        (lambda: {"block_table": ints(2, 2).long()}, "block_table must have dtype torch.int32"),
        (lambda: {"max_seq_len": 2**33 + 1}, "split the step"),
        (lambda: {"scale": float("nan")}, "scale must be a finite number"),
        (lambda: {"window": 0}, "window must be an integer of at least 1"),
        (lambda: {"softcap": 0.0}, "softcap must be a positive number"),
        (lambda: {"chunk": 64}, "takes no chunk"),
        (lambda: {"k_descale": 0.5}, "k_descale must be a tensor of one element"),
        (lambda: {"v_descale": floats(1)}, "a key is its own value"),
        (lambda: {"step": 4}, "step must be None or come from plan_latent"),
    ],
)
def test_bad_dense_input_is_named(builtin, changes, cause):
    with pytest.raises(ValueError, match=cause):
        call(builtin.latent_attention, dense_arguments(), changes())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"sources": keys()}, "a list of one or two"),
        (lambda: {"sources": [keys()] * 3}, "a list of one or two"),
        (lambda: {"sources": [keys("v41")]}, "unknown format 'v41'"),
        (lambda: {"sources": [keys("v32")]}, r"must be \[pages, entries, 656\]"),
        (lambda: {"sources": [keys("plain")]}, "must have dtype torch.bfloat16"),
        (lambda: {"sources": [keys(), keys("plain", zeros(3, 2, 512))]}, "one format and dtype"),
        (lambda: {"sources": [keys(slots=ints(3, 64))]}, "slots has tokens = 3, but q has 2"),
        (lambda: {"sources": [keys(cache=keys().cache.transpose(0, 1))]}, "must be contiguous"),
        (lambda: {"q": zeros(2, 4, 576)}, "v4 needs a bf16 q of 512 columns"),
        (lambda: {"k_descale": floats(1)}, "v4 takes no k_descale"),
        (lambda: {"window": 128}, "give a window as a list of slots"),
        (lambda: {"sinks": floats(64)}, "sinks has heads = 64, but q has 4"),
    ],
)
def test_bad_sparse_input_is_named(builtin, changes, cause):
    with pytest.raises(ValueError, match=cause):
        call(builtin.sparse_attention, sparse_arguments(), changes())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"b": zeros(2, 4, 16)}, "b has head size = 16, but a has 8"),
        (lambda: {"a_lse": floats(4, 2)}, "a_lse has tokens = 4, but a has 2"),
        (lambda: {"lse": zeros(2, 4)}, "lse must have dtype torch.float32"),
        (lambda: dict.fromkeys(["a", "b", "out"], zeros(2, 4, 5000)), "must be 1 to 4096"),
    ],
)
def test_bad_merge_input_is_named(builtin, changes, cause):
    with pytest.raises(ValueError, match=cause):
        call(builtin.merge_attention, merge_arguments(), changes())


def test_plan_of_another_step_is_refused(builtin):
    plan = builtin.plan_sparse(zeros(2, 2, 512), [keys()], Scoring(0.1), planning())
    with pytest.raises(ValueError, match=r"made for \('v4', \[2, 2, 512\]"):
        call(builtin.sparse_attention, sparse_arguments(), {"step": plan})
    with pytest.raises(ValueError, match="splits must be an integer of at least 1"):
        builtin.plan_sparse(zeros(2, 2, 512), [keys()], Scoring(0.1), planning(0))


@pytest.mark.parametrize("is_planned", [False, True])
def test_step_of_no_tokens_does_nothing(builtin, is_planned):
    q, out, scoring = zeros(0, 4, 512), zeros(0, 4, 512), Scoring(0.1)
    dense = zeros(3, 16, 512), AttentionBatch(ints(1), ints(0), ints(0, 2), 0, 0), scoring
    sparse = [Keys(dense[0], "plain", ints(0, 64), ints(0))], scoring
    plans = builtin.plan_latent(q, *dense, planning()), builtin.plan_sparse(q, *sparse, planning())
    plans = plans if is_planned else (None, None)
    assert builtin.latent_attention(q, dense[0], out, None, *dense[1:], plans[0]) is None
    assert builtin.sparse_attention(q, sparse[0], out, None, scoring, plans[1]) is None
    assert builtin.merge_attention(q, floats(0, 4), q, floats(0, 4), out, None) is None


def test_fp16_with_no_plan_and_a_length_past_k(builtin):
    draws, device = Draws(0), this_machine().device
    q, cache = (draws.normal(*shape).to(device).half() for shape in ((3, 2, 576), (9, 16, 576)))
    numbers = [0, 2, 3], [70, 5], [[4, 2, 8, 1, 6], [3, 0, 0, 0, 0]], [[5, 99]] * 3, [2, 1, 900]
    *batch, slots, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in numbers)
    results = []
    for backend in builtin, plain:
        results.append(q.new_zeros(2, 3, 2, 512))
        dense, sparse = results[-1]
        backend.latent_attention(
            q, cache, dense, None, AttentionBatch(*batch, 2, 70), Scoring(0.05)
        )
        backend.sparse_attention(
            q, [Keys(cache, "plain", slots, lengths)], sparse, None, Scoring(0.05)
        )
    torch.testing.assert_close(*results, rtol=0, atol=4e-3)  # two steps of fp16 at 4


@pytest.mark.parametrize("size", [1, 2, 3, 48, 64, 641, 2**20 + 1])
def test_division_by_a_page_size_is_exact(size):
    _, reciprocal, shift = divisor(size)
    last = (2**31 - 1) // size * size
    assert 2**31 <= reciprocal < 2**32
    for slot in 0, size - 1, size, last - 1, last, 2**31 - 1:
        assert 2 * slot * reciprocal >> 32 >> shift == slot // size


@named(
    "row",
    {
        "dense": (DENSE, DenseCase(requests=((5, 200), (1, 70)), heads=20, page_size=128, units=3)),
        "sparse": (SPARSE, SparseCase(lengths=(70,), second=(40,), heads=72, units=4)),
    },
)
def test_hoppers_wide_blocks(rig_with, row):
    """Without a card, the other cases plan for a target that has only narrow ones."""
    rig = rig_with("builtin", target=target_named("sm90"))
    check(rig, *row)
    assert rig.bound_used > 0
