"""Paged attention across all features at once: seeded draws, and Hypothesis beside them."""

import random
from functools import partial

import pytest

from infercts.harness.explore import explore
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
