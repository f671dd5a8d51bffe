"""The quantiser: each scale against its rule, and each value against the scale that it got."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.matmul.axes import RULES
from suite.matmul.operations import QUANTIZE
from suite.matmul.quantize_case import KINDS
from suite.matmul.quantize_case import QuantizeCase as Case
from suite.naming import named

pytestmark = pytest.mark.matmul

each_rule = named("rule", RULES)
SWEPT = (Condition.GRAPH, Condition.HUGE_OFFSETS)


@each_rule
@pytest.mark.parametrize("dtype", DTYPES)
def test_kinds_of_block(rig, rule, dtype):
    """With one scale for the tensor, a call has just one block. So that gets more calls."""
    case = rule(Case(m=24, dtype=dtype, off=SWEPT))
    if case.format in ("fp8-tensor", "fp8-block"):
        case = case.but(m=3, then=tuple((m, 0) for m in (1, 2, 4, 5)))
    for kind in KINDS:
        check(rig, QUANTIZE, case.but(pattern=kind))


@each_rule
def test_sizes(rig, rule):
    rows = (1, 2, 16, 31, 32, 33, 64, 127, 128, 129, 256, 384, 513, 1024, 2049, 3072)
    depths = (16, 32, 48, 64, 96, 100, 192, 384, 1152, 2304, 4096, 5120, 8320, 14_336, 53_248)
    shapes = (*((3, k) for k in depths), *((m, 128) for m in rows))
    case = rule(Case(m=9, k=128, off=(*SWEPT, Condition.PADDING, *CONTIGUOUS)))
    check(rig, QUANTIZE, case.but(then=shapes), smaller=case.but(then=shapes[:9]))


@named("rule", {name: rule for name, rule in RULES.items() if name != "fp8-block"})
def test_many_rows(rig, rule):
    """A whole prefill; and more rows than one side of a grid may have."""
    check(rig, QUANTIZE, rule(Case(m=1024, k=2048, then=((8195, 256), (70_001, 32)), off=SWEPT)))


@named("rule", {name: RULES[name] for name in ("given-scale", "fp8-row", "fp8-block", "nvfp4")})
def test_layouts(rig, rule):
    case = rule(Case(m=9, off=(Condition.PADDING,)))
    for far in "x", "out":
        check(rig, QUANTIZE, case.but(far=far))
    if "odd-strides" not in rig.scope(QUANTIZE.name).without:
        check(rig, QUANTIZE, case.but(also=(Condition.ODD_STRIDES,)))


test_seeded = seeded_test(QUANTIZE, 12)
test_any_input_matches_the_oracle = property_test(matches_the_oracle(QUANTIZE))
