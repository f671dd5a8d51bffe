"""The router: which experts it chooses, and their weights."""

import pytest

from infercts.protocol import Condition
from infercts.protocol.moe import SCORES
from suite.common.case import CONTIGUOUS
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.moe.operations import ROUTE
from suite.moe.routing import BIASES, LOGIT_TYPES, PATTERNS
from suite.moe.routing import RouteCase as Case
from suite.naming import named

pytestmark = pytest.mark.moe

BASE = Case(tokens=8, off=(Condition.HUGE_OFFSETS,))
V32 = BASE.but(
    experts=256, chosen=8, groups=8, kept_groups=4, score="sigmoid", bias="small", scale=2.5
)
V4 = BASE.but(experts=384, score="sqrt-softplus", bias="small", scale=1.5)
MODELS = {
    "deepseek-v2": BASE.but(
        experts=160, groups=8, kept_groups=3, score="softmax", renormalize=False
    ),
    "deepseek-v3.2": V32,
    "deepseek-v4.1": V4,
    "glm-5": V32.but(groups=1, kept_groups=1, bias="large"),
    "gpt-oss": BASE.but(experts=128, chosen=4, score="softmax"),
    "kimi-k2": V32.but(experts=384, groups=1, kept_groups=1, scale=2.827),
    "llama-4": BASE.but(experts=16, chosen=1, score="sigmoid", renormalize=False),
    "nemotron-3": V32.but(experts=512, chosen=22, groups=1, kept_groups=1, scale=5.0),
    "qwen3.5": BASE.but(experts=512, chosen=10, score="softmax"),
}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern(rig, pattern, score):
    """Raw weights show the score itself, and renormalised ones the sum."""
    for renormalize in False, True:
        check(rig, ROUTE, BASE.but(pattern=pattern, score=score, renormalize=renormalize))


@pytest.mark.parametrize("pattern", [x for x in PATTERNS if x != "normal"])
def test_pattern_in_groups(rig, pattern):
    check(rig, ROUTE, V32.but(pattern=pattern))


@pytest.mark.parametrize("bias", BIASES)
@named("case", {"softmax": BASE.but(score="softmax"), "v3.2": V32, "v4.1": V4})
def test_bias_chooses_and_does_not_weigh(rig, case, bias):
    """https://github.com/ROCm/aiter/pull/4247"""
    check(rig, ROUTE, case.but(bias=bias))


@named("case", MODELS)
def test_model(rig, case):
    check(rig, ROUTE, case)


@named("case", MODELS)
def test_model_at_each_size_of_batch(rig, case):
    for tokens in 1, 2, 16, 33, 64, 128, 257, 1025, 4100:
        check(rig, ROUTE, case.but(tokens=tokens, off=CONTIGUOUS), large=True)


@named(
    "case",
    {
        "no-tokens": BASE.but(tokens=0),
        "one-expert": BASE.but(experts=1, chosen=1),
        "all-are-chosen": BASE.but(experts=7, chosen=7),
        "1000-experts": BASE.but(experts=1000, chosen=33),
        "whole-groups-are-chosen": V32.but(experts=24, groups=6, kept_groups=2),
        "all-groups-are-kept": V32.but(kept_groups=8),
        "one-group-is-kept": V32.but(groups=4, kept_groups=1),
        "ranks-of-exactly-0": V32.but(experts=16, chosen=4, bias="zero", pattern="masked"),
        "16-groups": V32.but(groups=16, kept_groups=5),
        "groups-with-no-bias": V32.but(bias=None, pattern="lone-best"),
        "70000-tokens": BASE.but(tokens=70_000, experts=8, chosen=2),
        "padding-in-groups": V32.but(padding=True),
    },
)
def test_extent(rig, case):
    check(rig, ROUTE, case)


@pytest.mark.parametrize("dtype", LOGIT_TYPES[1:])
@pytest.mark.parametrize("score", SCORES)
def test_16_bit_logits_are_scored_in_fp32(rig, score, dtype):
    check(rig, ROUTE, BASE.but(score=score, dtype=dtype, renormalize=False))


@pytest.mark.parametrize("far", ["ids", "weights"])
def test_rows_at_huge_offsets(rig, far):
    check(rig, ROUTE, Case(far=far))


def test_odd_strides_with_every_operand(rig):
    check(rig, ROUTE, Case(bias="deciding", padding=True, also=(Condition.ODD_STRIDES,)))


test_seeded = seeded_test(ROUTE, 8)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(ROUTE))
