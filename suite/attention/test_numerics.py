"""Paged attention on inputs that leave no room for a narrow type or an unsafe softmax."""

import pytest

from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import named

pytestmark = [
    pytest.mark.attention,
    pytest.mark.parametrize("dtype", DTYPES),
    named("splits", {"one-pass": 1, "16-segments": 16}),
]


def check_with(rig, dtype, splits, **fields):
    check(rig, ATTENTION, Case(heads=(5, 1), dtype=dtype, splits=splits, **fields))


def test_scores_far_from_zero(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 300), (1, 5)), pattern="ramp")


def test_masked_keys_lose_to_any_score(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 1), (3, 3)), pattern="sunken")


def test_sink_far_above_the_early_scores(rig, dtype, splits):
    """It must join the maximum of the whole row, and not that of one segment."""
    check_with(rig, dtype, splits, requests=((1, 2100),), pattern="ramp", sinks=True)


def test_result_is_rounded_once(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 512), (1, 8)), pattern="mean")


def test_whole_range_of_the_type(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 200), (1, 1100)), pattern="extremes")


def test_whole_range_of_the_sinks(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 70), (1, 1)), pattern="extremes", sinks=True)


def test_saturated_softcap(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 150),), pattern="saturated", softcap=30.0)


def test_sum_of_many_like_values(rig, dtype, splits):
    check_with(rig, dtype, splits, requests=((1, 16384),), pattern="offset")
