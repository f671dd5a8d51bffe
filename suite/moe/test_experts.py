"""One layer of experts: its arithmetic in each format, and what engines hand it."""

import pytest

from infercts.protocol import Condition
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.moe.case import FORMATS, GLUS
from suite.moe.case import ExpertsCase as Case
from suite.moe.operations import EXPERTS
from suite.naming import named

pytestmark = pytest.mark.moe

NEAR = Case(off=(Condition.HUGE_OFFSETS,))
NARROW = NEAR.but(hidden=32, width=32)
NO_PADDING = (Condition.HUGE_OFFSETS, Condition.PADDING)
# With one choice, an output is a single h, however small.
SELECTOR = NEAR.but(pattern="selector", tokens=20, experts=2, chosen=1)
FEW = NARROW.but(tokens=2, experts=48, live=4, chosen=3, cards=2, off=NO_PADDING, unpacked=True)
MAIN_FORMATS = ("16-bit", "fp8-block", "mxfp4", "nvfp4")

each_format = pytest.mark.parametrize("format", FORMATS)
each_main_format = pytest.mark.parametrize("format", MAIN_FORMATS)


@each_format
def test_lattice(rig, format):
    check(rig, EXPERTS, Case(format=format))


@each_format
def test_every_code_and_scale(rig, format):
    check(rig, EXPERTS, SELECTOR.but(format=format))


def test_subnormal_and_zero_scales(rig):
    check(rig, EXPERTS, SELECTOR.but(format="nvfp4", subnormal_scales=True))


@each_format
def test_dense_random_input(rig, format):
    check(rig, EXPERTS, NEAR.but(format=format, pattern="normal"))


@each_main_format
@named("glu", GLUS)
def test_glu(rig, glu, format):
    """The curve, and both limits. The gate has none below."""
    check(rig, EXPERTS, SELECTOR.but(format=format, glu=glu, gain=2.0))


@each_main_format
@pytest.mark.parametrize("pattern", ["lattice", "selector"])
def test_biases(rig, pattern, format):
    """The first comes before the limit, and the second before the routing weight."""
    case = NEAR.but(format=format, pattern=pattern, bias=True)
    has_limit = "gpt-oss-glu" not in rig.scope("experts").without
    check(rig, EXPERTS, case.but(glu=GLUS["gpt-oss-glu"]) if has_limit else case)


@each_main_format
@pytest.mark.parametrize("pattern", ["lattice", "selector"])
def test_fp16(rig, pattern, format):
    check(rig, EXPERTS, NEAR.but(format=format, pattern=pattern, dtype="float16"))


@each_main_format
@named(
    "changes",
    {
        "exp-overflows": {"gain": 32.0},
        "h-past-fp16": {"gain": 256.0},
        "small-h": {"gain": 2.0**-4},
        "large-x-and-small-scales": {"shift": 20},
        "small-x-and-large-scales": {"shift": -8},
    },
)
def test_range(rig, changes, format):
    check(rig, EXPERTS, SELECTOR.but(format=format, dtype="bfloat16", **changes))


@each_main_format
@named("sizes", {"gate-up": (1024, 128), "down": (128, 1024)})
def test_sums_are_kept_in_fp32(rig, sizes, format):
    case = NEAR.but(format=format, pattern="climbing", tokens=3, experts=1, chosen=1)
    check(rig, EXPERTS, case.but(hidden=sizes[0], width=sizes[1]))


@named(
    "case",
    {
        "no-tokens": NEAR.but(tokens=0, off=(Condition.PADDING,)),
        "only-padding": NEAR.but(tokens=0),
        "one-token": NEAR.but(tokens=1, off=(Condition.PADDING,)),
        "whole-tiles": NARROW.but(hidden=256, width=128, tokens=2, off=NO_PADDING),
        "one-expert": NEAR.but(experts=1, chosen=1),
        "all-are-chosen": NEAR.but(chosen=4),
        "22-choices": NARROW.but(tokens=1, experts=24, chosen=22, off=NO_PADDING),
        "more-experts-than-a-band-of-tiles": NARROW.but(tokens=12, experts=11, chosen=3),
        "past-4096-choices": NARROW.but(tokens=187, experts=22, chosen=22, off=NO_PADDING),
        "zero-and-negative-weights": NEAR.but(pattern="selector", signed_weights=True),
        "nothing-on-this-card": NEAR.but(expert_map="range", load="elsewhere"),
        "more-choices-than-experts-here": NEAR.but(experts=2, chosen=5, expert_map="range"),
        "ids-past-8-bits": NEAR.but(expert_map="scattered", cards=130, chosen=8),
        "dropped-choices-with-a-map": NEAR.but(
            expert_map="range", cards=2, dropped=True, bias=True
        ),
    },
)
def test_choices(rig, case):
    check(rig, EXPERTS, case)


@each_format
@named(
    "case",
    {
        "lattice": FEW.but(hidden=160, width=96),
        "every-operand": FEW.but(pattern="selector", expert_map="range", dropped=True),
    },
)
def test_few_tokens_among_many_experts(rig, case, format):
    """Decode steps often have kernels of their own, which do not sort the tokens."""
    without = set(rig.scope("experts").without)
    if case.expert_map:
        has_bias = not {"bias", f"bias+{format}"} & without
        case = case.but(bias=has_bias, dropped="dropped-choices" not in without)
    check(rig, EXPERTS, case.but(format=format))


@each_main_format
def test_all_tokens_choose_alike(rig, format):
    check(rig, EXPERTS, NEAR.but(format=format, tokens=55, experts=3, chosen=1, load="same"))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@named(
    "case",
    {
        "lattice": Case(tokens=40, experts=2, chosen=1, load="same", bias=True),
        "selector": SELECTOR,
        "odd-strides": Case(tokens=3, experts=2, also=(Condition.ODD_STRIDES,)),
    },
)
def test_fp4_planned_for_a_card_with_no_fp4_units(rig, case, format):
    check(rig, EXPERTS, case.but(format=format, unpacked=True))


@each_format
@pytest.mark.parametrize("spoiled", ["tokens", "expert"])
def test_nan_stays_in_its_own_rows(rig, spoiled, format):
    """https://github.com/vllm-project/vllm/pull/39743, and FlashInfer's issue 3103."""
    check(rig, EXPERTS, NEAR.but(format=format, spoiled=spoiled, tokens=12, live=4))


@each_main_format
def test_bias_of_an_expert_elsewhere_is_left_out(rig, format):
    check(rig, EXPERTS, NEAR.but(format=format, expert_map="range", bias=True))


@named(
    "case",
    {
        "down": Case(far="down"),
        "scales": Case(far="scales", format="fp8-block"),
        "x": Case(far="x", off=(Condition.PADDING,)),
        "x-to-quantize": Case(far="x", format="fp8-block", off=(Condition.PADDING,)),
        "out": Case(far="out", off=(Condition.PADDING,)),
    },
)
def test_huge_offsets(rig, case):
    check(rig, EXPERTS, case)


@each_main_format
@pytest.mark.parametrize("condition", ["odd-strides", "unmapped-edges", "reuse"])
def test_condition_with_every_operand(rig, condition, format):
    """Scales of rows that pad a tile: https://github.com/ROCm/aiter/issues/5769"""
    without = rig.scope("experts").without
    case = Case(format=format, tokens=5, experts=3, also=(Condition(condition),))
    case = case.but(bias="bias" not in without, off=(Condition.PADDING, Condition.GRAPH))
    check(rig, EXPERTS, case if "expert-map" in without else case.but(expert_map="range", cards=2))


test_seeded = seeded_test(EXPERTS, 12)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(EXPERTS))
