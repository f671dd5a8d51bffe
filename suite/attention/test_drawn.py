"""Paged attention across all features at once: seeded draws, and Hypothesis beside them."""

import random
from functools import partial

import pytest

from infercts.harness.cases.explore import explore
from infercts.protocol import Condition
from suite.attention.case import AttentionCase, draw_case
from suite.attention.step import check_attention

pytestmark = pytest.mark.attention


def drawer(rig, **options):
    scope = rig.scope("paged_attention")
    return partial(draw_case, scope=scope, fp8=rig.target.fp8 is not None, **options)


@pytest.mark.parametrize("draw", range(24))
def test_seeded(rig, draw):
    check_attention(rig, drawer(rig)(random.Random(rig.seed).choice))


@pytest.mark.parametrize("draw", range(12))
def test_seeded_long(rig, draw):
    check_attention(rig, drawer(rig, long=True)(random.Random(rig.seed).choice), large=True)


def test_any_step_matches_the_oracle(rig):
    explore(rig, AttentionCase, drawer(rig), partial(check_attention, rig))


def test_any_split_count_counts_every_key_once(rig):
    windows = [None] if "window" in rig.scope("paged_attention").without else [None, 100, 333]

    def draw(choose):
        return AttentionCase(
            requests=((1, choose(range(1, 700))),),
            heads=(4, 1),
            pattern="census",
            window=choose(windows),
            splits=choose(range(1, 25)),
        )

    explore(rig, AttentionCase, draw, partial(check_attention, rig))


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
        off=(Condition.EMPTY_REQUESTS, Condition.PADDING) * (draw % 2),  # real first and last seats
    )
    check_attention(rig, case)
