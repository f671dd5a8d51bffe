"""Memory layouts and serving conditions, with the smallest inputs of publicly reported faults."""

import pytest

from infercts.protocol import Condition
from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.case import CONTIGUOUS, PLAIN
from suite.common.operation import check
from suite.naming import named

pytestmark = pytest.mark.attention

BASE = Case(requests=((1, 70), (1, 33), (1, 20)), heads=(4, 2), pattern="noise")
each_path = named("splits", {"one-pass": 1, "split": 2})


@named("odd", {"aligned": (), "odd-strides": (Condition.ODD_STRIDES,)})
@pytest.mark.parametrize("pool", ["fused", "interleaved", "separate"])
def test_pool_layout(rig, pool, odd):
    """Interleaved pages: https://github.com/ROCm/aiter/pull/3498"""
    check(rig, ATTENTION, BASE.but(pool=pool, also=odd, splits=2, heads=(6, 3)))


@each_path
def test_caches_that_differ_in_their_page_stride_alone(rig, splits):
    check(rig, ATTENTION, BASE.but(pool="alike", splits=splits))


@named(
    "requests",
    {
        "one-each": ((0, 70), (3, 33), (0, 20), (1, 9)),
        "two-each": ((2, 70), (1, 33), (3, 20), (2, 9)),
        "prefills": ((20, 70), (18, 33), (22, 22), (20, 20)),
    },
)
def test_ragged_batch_whose_totals_look_uniform(rig, requests):
    case = BASE.but(requests=requests, heads=(2, 1))
    check(rig, ATTENTION, case.but(off=(Condition.EMPTY_REQUESTS, Condition.PADDING)))


@named("requests", {"verify": ((4, 70), (2, 33), (3, 9)), "prefill": ((20, 70), (33, 33), (1, 40))})
def test_ragged_batch_padded_to_a_uniform_one(rig, requests):
    case = BASE.but(requests=requests, heads=(2, 1), fills_graph=True)
    check(rig, ATTENTION, case.but(off=(Condition.EMPTY_REQUESTS,)))


@each_path
def test_odd_strides_of_the_small_tensors(rig, splits):
    check(rig, ATTENTION, BASE.but(sinks=True, also=(Condition.ODD_STRIDES,), splits=splits))


@named(
    "case",
    {
        "decode": BASE,
        "longer-decode": BASE.but(requests=((1, 700), (1, 530)), heads=(4, 1)),
        "verify": BASE.but(requests=((4, 70), (4, 33))),
        "prefill": BASE.but(requests=((64, 64),)),
        "mixed": BASE.but(requests=((1, 70), (40, 40), (35, 90)), heads=(4, 1)),
    },
)
@named("off", {"plain": PLAIN, "contiguous": CONTIGUOUS})
def test_fast_paths_for_plain_input(rig, case, off):
    check(rig, ATTENTION, case.but(off=off))


@each_path
@pytest.mark.parametrize("name", ["q", "out"])
def test_one_contiguous_tensor_says_nothing_of_the_others(rig, name, splits):
    check(rig, ATTENTION, BASE.but(contiguous=name, splits=splits))


@each_path
@pytest.mark.parametrize("far", ["q", "out"])
def test_rows_at_huge_offsets(rig, far, splits):
    """Without padding, so that the farthest rows are real."""
    case = BASE.but(requests=((1, 20),) * 9, heads=(2, 1), off=(Condition.PADDING,))
    check(rig, ATTENTION, case.but(far=far, splits=splits))


@each_path
def test_requests_share_a_cached_prefix(rig, splits):
    case = BASE.but(requests=((1, 600), (1, 520), (1, 513)), heads=(2, 1), shared_prefix=512)
    check(rig, ATTENTION, case.but(splits=splits))


@named("requests", {"verify": ((4, 530), (9, 516)), "prefill": ((40, 530), (30, 520), (1, 513))})
def test_new_tokens_lie_in_shared_pages(rig, requests):
    """Requests that arrive together share a prefix while it is still being computed."""
    check(rig, ATTENTION, BASE.but(requests=requests, heads=(2, 1), shared_prefix=512))


def test_page_numbers_past_16_bits(rig):
    """https://github.com/ROCm/aiter/issues/3062"""
    check(rig, ATTENTION, BASE.but(heads=(4, 1), first_page=2**16 - 4, splits=1))


@each_path
def test_one_key_in_a_poisoned_page(rig, splits):
    """Zero times NaN: https://github.com/vllm-project/vllm/pull/47305

    A split with no keys: https://github.com/ROCm/aiter/pull/3641
    """
    check(rig, ATTENTION, BASE.but(requests=((1, 1),), splits=splits))


def test_many_rows_over_a_large_poisoned_page(rig):
    """Where a page holds whole tiles, a kernel may load them whole."""
    case = BASE.but(requests=((100, 170),), heads=(4, 1), page_size=256, splits=1)
    check(rig, ATTENTION, case)


@pytest.mark.parametrize("tokens", [8, 16])
def test_more_splits_than_tiles(rig, tokens):
    """Partial results that were never written: https://github.com/ROCm/aiter/pull/3069"""
    check(rig, ATTENTION, BASE.but(requests=((tokens, 70),), heads=(2, 1), splits=16))


def test_more_tokens_than_requests(rig):
    """Scratch sized by requests: https://github.com/vllm-project/vllm/pull/52879"""
    case = BASE.but(requests=((2, 20),) * 33, heads=(1, 1), splits=2)
    check(rig, ATTENTION, case.but(off=(Condition.EMPTY_REQUESTS, Condition.PADDING)))


@named("requests", {"decode": ((1, 200), (1, 3)), "mixed": ((1, 150), (18, 30), (2, 2))})
def test_after_another_step_on_the_same_buffers(rig, requests):
    check(rig, ATTENTION, BASE.but(requests=requests, heads=(2, 1), also=(Condition.REUSE,)))


@named("requests", {"decode": ((1, 400), (1, 90)), "mixed": ((1, 150), (18, 130), (2, 2))})
def test_global_layer_after_a_local_one(rig, requests):
    """Layers share a step's batch, but nothing that follows from their scoring."""
    check(rig, ATTENTION, BASE.but(requests=requests, heads=(2, 1), window_before=20))
