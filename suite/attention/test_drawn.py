"""Paged attention across all features at once: seeded draws, and Hypothesis beside them."""

import random

import pytest

from infercts.harness.cases.explore import Property
from infercts.protocol import Condition
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.common.properties import check_drawn, matches_the_oracle, property_test, seeded_test

pytestmark = pytest.mark.attention

test_seeded = seeded_test(ATTENTION, 24)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(ATTENTION))


@pytest.mark.parametrize("draw", range(12))
def test_seeded_long(rig, draw):
    check_drawn(rig, ATTENTION, large=True, long=True)


def draw_split(rig, choose):
    windows = [None] if "window" in rig.scope("paged_attention").without else [None, 100, 333]
    return AttentionCase(
        requests=((1, choose(range(1, 700))),),
        heads=(4, 1),
        pattern="census",
        window=choose(windows),
        splits=choose(range(1, 25)),
    )


test_any_split_count_counts_every_key_once = property_test(
    Property(AttentionCase, draw_split, lambda rig, case: check(rig, ATTENTION, case))
)


@pytest.mark.parametrize("draw", range(16))
def test_ragged_batch_under_the_backends_own_split(rig, draw):
    """On a card of few units, a program's work begins and ends anywhere in the batch."""
    without, choose = rig.scope("paged_attention").without, random.Random(rig.seed).choice
    longest_query = 1 if "multi-query" in without else choose([1, 1, 3, 16])
    contexts = [0, 1, 63, 64, 127, 128, 255, 256, *range(130, 700, 57)]
    new_tokens = [choose([longest_query, longest_query, 1]) for _ in range(choose([2, 3, 5, 7]))]
    case = AttentionCase(
        requests=tuple((new, new + choose(contexts)) for new in new_tokens),
        heads=choose([(2, 1), (4, 2), (9, 1)]),
        pattern=choose(["census", "needles"]),
        window=None if "window" in without else choose([None, None, 300]),
        sinks="sinks" not in without and choose([False, True]),
        units=choose([2, 3, 5, 16]),
        off=(Condition.EMPTY_REQUESTS, Condition.PADDING)
        * (draw % 2),  # so that both ends are real
    )
    check(rig, ATTENTION, case)


@pytest.mark.parametrize("draw", range(8))
def test_mixed_batch_under_the_backends_own_split(rig, draw):
    """Long decodes beside prefills with and without a context, which have several tiles of rows."""
    without, choose = rig.scope("paged_attention").without, random.Random(rig.seed).choice
    requests = [(1, choose(range(300, 900))), (choose([17, 25, 40]), choose(range(260, 600)))]
    for _ in range(choose([1, 2, 3])):
        new = choose([1, 1, 19, 33])
        requests.insert(choose(range(3)), (new, new + choose([0, 0, 30, 127, 256])))
    case = AttentionCase(
        requests=tuple(requests),
        heads=choose([(8, 1), (7, 1), (12, 2)]),
        pattern=choose(["census", "needles"]),
        window=None if "window" in without else choose([None, None, 300]),
        sinks="sinks" not in without and choose([False, True]),
        units=choose([2, 4, 7, 24]),
        off=(Condition.EMPTY_REQUESTS, Condition.PADDING) * (draw % 2),
    )
    check(rig, ATTENTION, case)
