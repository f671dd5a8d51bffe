"""The top-k and top-p filter. Unless a case fixes them, each row has its own k, p and pattern."""

import pytest

from suite.common.operation import check
from suite.naming import named
from suite.tokenwise.sampling import FILTER, FilterCase

pytestmark = pytest.mark.tokenwise

each_filter = named("alone", {"top-k": {"top_p": False}, "top-p": {"top_k": False}})


@each_filter
@pytest.mark.parametrize("pattern", ["negative", "steep", "broad", "close", "masked", "dominant"])
def test_pattern(rig, pattern, alone):
    check(rig, FILTER, FilterCase(pattern=pattern, width=3000, **alone))


@pytest.mark.parametrize("k", [256, 257, 2049, 9000])
def test_one_k_for_all_rows(rig, k):
    check(rig, FILTER, FilterCase(tokens=4, width=9000, top_k=True, k=k, pattern="broad"))


def test_top_p_renormalises_the_k_best(rig):
    case = FilterCase(top_k=True, top_p=True, k=20, p=0.5, pattern="broad")
    check(rig, FILTER, case)


def test_p_of_zero_keeps_one(rig):
    check(rig, FILTER, FilterCase(top_p=True, p=0.0, pattern="normal"))


def test_k_of_one_where_the_best_logits_tie(rig):
    check(
        rig, FILTER, FilterCase(top_k=True, top_p=False, k=1, pattern="ends", ties=True, width=9000)
    )


def test_nucleus_of_thousands(rig):
    check(rig, FILTER, FilterCase(tokens=3, width=20_000, top_k=False, p=0.9, pattern="broad"))


@each_filter
def test_best_logits_in_one_lane(rig, alone):
    case = FilterCase(tokens=4, width=33_000, k=12, p=0.99, pattern="periodic")
    check(rig, FILTER, case.but(**alone))


def test_nucleus_ends_among_ties_below_the_best(rig):
    case = FilterCase(top_k=False, width=3000, p=0.97, pattern="negative", ties=True)
    check(rig, FILTER, case)


def test_ties_across_tiles(rig):
    case = FilterCase(tokens=3, width=20_000, top_k=False, p=0.7, pattern="close", ties=True)
    check(rig, FILTER, case)


@pytest.mark.parametrize("width", [1, 2, 32_000, 50_257, 129_280, 201_088, 262_144])
def test_vocabulary(rig, width):
    check(rig, FILTER, FilterCase(tokens=8, width=width))


def test_best_logits_at_the_ends_of_a_real_vocabulary(rig):
    check(rig, FILTER, FilterCase(tokens=1, width=151_936, k=50, p=0.9, pattern="ends"))
