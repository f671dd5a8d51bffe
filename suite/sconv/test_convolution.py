"""The causal convolution over paged state: its output, and every element of the state."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS, PLAIN
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.naming import named
from suite.sconv.case import SconvCase as Case
from suite.sconv.operations import SCONV

pytestmark = pytest.mark.sconv

MIXED = SCONV.typical


@named(
    "requests",
    {
        "no-tokens": ((0, 0),),
        "one-token": ((1, 1),),
        "decode": ((1, 40), (1, 7), (1, 8), (1, 9)),
        "verify": ((3, 20), (3, 6), (3, 11)),
        "prefill": ((37, 37),),
        "resumed-prefill": ((18, 51),),
        "contexts-shorter-than-the-taps": ((1, 1), (1, 2), (1, 3), (2, 2), (2, 3)),
        "taps-across-a-page": ((1, 16), (1, 17), (1, 18), (1, 19), (2, 17)),
        "taps-toward-the-previous-request": ((5, 5), (2, 12), (1, 1), (4, 4)),
        "300-requests": tuple((1, 1 + n * 7 % 31) for n in range(300)),
        "late-positions": ((1, 2**16 + 1), (5, 2**17 + 2), (1, 2**20)),
        "long-prefill": ((8192, 8192), (517, 1000)),
    },
)
def test_batch(rig, requests):
    check(rig, SCONV, Case(requests=requests))


def test_no_rows_at_all(rig):
    check(rig, SCONV, Case(requests=((0, 0),), off=(Condition.PADDING,)))


@pytest.mark.parametrize("dtype", DTYPES)
@named("residual", {"bare": False, "residual": True})
@named("silu", {"linear": False, "silu": True})
def test_activation_then_residual_then_one_rounding(rig, silu, residual, dtype):
    check(rig, SCONV, MIXED.but(silu=silu, residual=residual, dtype=dtype))


def test_silu_where_exp_overflows(rig):
    check(rig, SCONV, MIXED.but(silu=True, residual=False, gain=100.0))


@pytest.mark.parametrize("dtype", DTYPES)
@named("residual", {"bare": False, "residual": True})
def test_whole_range_of_the_type(rig, residual, dtype):
    check(rig, SCONV, MIXED.but(extreme=True, residual=residual, dtype=dtype))


@pytest.mark.parametrize(("before", "behind"), [(0, 96), (96, 0), (3, 5), (1280, 128), (33_000, 0)])
def test_other_streams_stay_intact(rig, before, behind):
    check(rig, SCONV, MIXED.but(others=(before, behind), off=(Condition.POISON,)))


@pytest.mark.parametrize(
    ("taps", "page_size"), [(1, 4), (2, 2), (3, 3), (4, 7), (4, 64), (8, 8), (17, 32)]
)
def test_taps_and_page_size(rig, taps, page_size):
    check(rig, SCONV, MIXED.but(taps=taps, page_size=page_size))


@pytest.mark.parametrize(
    ("heads", "width"), [(1, 1), (3, 7), (5, 72), (1, 300), (8, 512), (9, 1024)]
)
def test_heads_and_width(rig, heads, width):
    check(rig, SCONV, MIXED.but(heads=heads, width=width))


def test_model_shape(rig):
    check(rig, SCONV, Case(requests=((600, 600), *((1, 50),) * 64), heads=8, width=512))


@named(
    "case",
    {
        "plain": MIXED.but(off=PLAIN),
        "contiguous": MIXED.but(off=CONTIGUOUS),
        "contiguous-x-alone": MIXED.but(contiguous="x"),
        "contiguous-out-alone": MIXED.but(contiguous="out"),
        "odd-strides": MIXED.but(also=(Condition.ODD_STRIDES,), heads=3),
        "reuse": MIXED.but(also=(Condition.REUSE,)),
        "padding-between-real-rows": MIXED.but(dropped=(0, 2)),
        "slots-past-24-bits": MIXED.but(
            heads=1, width=32, others=(0, 0), page_size=4, first_page=2**22 + 1, off=CONTIGUOUS
        ),
        "page-numbers-past-16-bits": MIXED.but(first_page=2**16 - 4),
    },
)
def test_serving(rig, case):
    check(rig, SCONV, case)


@pytest.mark.parametrize("far", ["x", "out"])
def test_rows_at_huge_offsets(rig, far):
    """Token index times row pitch: https://github.com/sgl-project/sglang/pull/33665"""
    check(rig, SCONV, MIXED.but(far=far, off=(Condition.PADDING,)))


test_seeded = seeded_test(SCONV, 24)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(SCONV))
