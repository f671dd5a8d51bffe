"""A declared rounding is allowed for, an undeclared one is not, and faults are still caught."""

from functools import partial

import pytest

from infercts.harness.cases.rig import CaseFailure
from suite.attention import test_long_contexts as long_contexts
from suite.attention import test_numerics as numerics
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = pytest.mark.selftest

BACKENDS = "suite.selftest.peers.rounding"
in_bf16 = {"dtype": "bfloat16", "splits": 16}
census = partial(long_contexts.test_32k_decode, splits=16, pattern="census")
fp8 = AttentionCase(requests=((1, 1), (1, 64)) * 4, heads=(8, 8), fp8=True, descales=(0.07, 0.75))


@named(
    "case",
    {
        "mean-bf16": partial(numerics.test_result_is_rounded_once, **in_bf16),
        "mean-fp16": partial(numerics.test_result_is_rounded_once, dtype="float16", splits=16),
        "mean-fp8": partial(long_contexts.test_long, case=fp8, pattern="mean"),
    },
)
def test_rounded_partials_pass_only_where_declared(rig_with, case):
    rig = rig_with(f"{BACKENDS}:Declared")
    case(rig)
    assert 0.2 < rig.bound_used <= 1
    with pytest.raises(CaseFailure, match="bound"):
        case(rig_with(f"{BACKENDS}:Undeclared"))


def test_census_passes_with_rounded_partials(rig_with):
    rig = rig_with(f"{BACKENDS}:Declared")
    census(rig)
    assert 0.2 < rig.bound_used <= 1


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        ("AlsoLosesOneKey", census),
        ("AlsoRoundsScores", partial(numerics.test_scores_far_from_zero, **in_bf16)),
        ("AlsoRoundsItsSums", partial(numerics.test_sum_of_many_like_values, **in_bf16)),
    ],
    ids=["lost-key", "rounded-scores", "narrow-accumulator"],
)
def test_declaring_it_excuses_nothing_else(rig_with, backend, case):
    with pytest.raises(CaseFailure, match="bound"):
        case(rig_with(f"{BACKENDS}:{backend}"))


def check_fp8_dots(rig, pattern, keys):
    case = AttentionCase(requests=((1, keys),), heads=(4, 1), pattern=pattern, fp8_queries=True)
    check(rig, ATTENTION, case.but(head_size=64).under())


@pytest.mark.parametrize("pattern", ["noise", "needles", "census", "landmarks", "ramp", "mean"])
def test_fp8_dots_pass_where_declared(rig_with, pattern):
    check_fp8_dots(rig := rig_with(f"{BACKENDS}:Fp8Dots"), pattern, 300)
    assert 0 < rig.bound_used <= 1


@pytest.mark.parametrize(
    ("backend", "pattern", "keys"),
    [
        ("UndeclaredFp8Dots", "census", 300),
        ("UnscaledFp8Weights", "pedestal", 4100),
        ("NeverLeavesTheShortAccumulator", "offset", 32768),
    ],
)
def test_other_fp8_dots_fail(rig_with, backend, pattern, keys):
    check_fp8_dots(rig_with(f"{BACKENDS}:Fp8Dots"), pattern, keys)
    with pytest.raises(CaseFailure, match="bound"):
        check_fp8_dots(rig_with(f"{BACKENDS}:{backend}"), pattern, keys)
