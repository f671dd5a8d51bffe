"""The scaled matmul's arithmetic: every code and scale, its accumulators, and its last rounding."""

import pytest

from infercts.protocol import Condition
from infercts.results.records import Outcome
from infercts.targets import target_named
from suite.common.case import CONTIGUOUS
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.matmul.case import EVERY_FORMAT
from suite.matmul.case import MatmulCase as Case
from suite.matmul.operations import MATMUL, QUANTIZE
from suite.matmul.quantize_case import QuantizeCase
from suite.naming import named

pytestmark = pytest.mark.matmul

each_format = named("formats", EVERY_FORMAT)
NEAR = (Condition.HUGE_OFFSETS,)


@each_format
def test_every_code_and_scale(rig, formats):
    """Each output is one product. The first round has usual scales, and the second extreme ones."""
    for wide in False, True:
        for pattern in "one-hot", "one-hot-weights":
            case = Case(m=70, pattern=pattern, wide=wide, off=NEAR, **formats)
            check(rig, MATMUL, case.but(any_scales=allows(rig, "any-scales")))


@each_format
def test_accumulator_is_wide(rig, formats):
    """A sum that stays in a narrow accumulator loses small products beside large ones."""
    case = Case(m=3, n=64, k=7168, pattern="positive", off=NEAR, **formats)
    check(rig, MATMUL, case.but(then_on_gpu=(2048,)), large=True, smaller=case.but(n=16, k=2048))
    case = case.but(pattern="ballast", k=1024, then=((3, 0, 4096), (70, 0, 1024), (300, 0, 1024)))
    check(rig, MATMUL, case.but(then_on_gpu=(20_000,)), large=True, smaller=case.but(n=16, then=()))


@each_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_noise(rig, formats, dtype):
    """Codes fill their range, so a sum that has yet to be scaled is too large for fp16."""
    case = Case(m=13, pattern="noise", dtype=dtype, off=NEAR, **formats)
    check(rig, MATMUL, case.but(bias=allows(rig, "bias"), any_scales=allows(rig, "any-scales")))


def allows(rig, feature):
    return feature not in rig.scope(MATMUL.name).without


@named(
    "case",
    {
        "16-bit": Case(m=5, weights="16-bit"),
        "fp8-block": Case(m=5, weights="fp8-block"),
        "fp8-tensor": Case(m=5, weights="fp8-tensor"),
        "mxfp4": Case(m=5, weights="mxfp4"),
        "nvfp4": Case(m=5, weights="nvfp4"),
        "weight-only": Case(m=5, weight_only=True),
    },
)
def test_layouts(rig, case):
    """Each tensor in turn reaches huge offsets; and a call leaves nothing behind for the next."""
    for far in "w", "a", "out":
        check(rig, MATMUL, case.but(far=far, m=19, off=(Condition.PADDING,)))
    if allows(rig, "reuse"):
        check(rig, MATMUL, case.but(also=(Condition.REUSE,), off=CONTIGUOUS))


@named("formats", {x: EVERY_FORMAT[x] for x in ("fp8-tensor", "mxfp4", "weight-only-nvfp4")})
def test_odd_strides(rig, formats):
    """Among them, scales that are stored column by column."""
    check(rig, MATMUL, Case(m=5, n=48, k=160, also=(Condition.ODD_STRIDES,), **formats))


def test_no_rows(rig):
    check(rig, MATMUL, Case(m=0))


@pytest.mark.cdna3
@named(
    "call",
    {
        **{
            name: (MATMUL, Case(m=19, pattern="one-hot", any_scales=True, **EVERY_FORMAT[name]))
            for name in ("fp8-tensor", "fp8-row", "fp8-block", "weight-only-fp8-row")
        },
        **{
            f"quantize-{name}": (QUANTIZE, QuantizeCase(m=19, format=format, rule=rule))
            for name, format, rule in (
                ("given", "fp8-tensor", "given"),
                ("fp8-row", "fp8-row", "amax"),
                ("fp8-group", "fp8-group", "amax"),
                ("power-of-two", "fp8-group", "power-of-two"),
            )
        },
    },
)
def test_fnuz(rig, call):
    """Byte 0x38 is 1.0 in e4m3fn and 0.5 in gfx942's e4m3fnuz, where 0x80 is NaN."""
    rig.require(call[0].name)
    rig.target = rig.machine.fit(target_named("cdna3"))
    if rig.target.fp8 != "e4m3fnuz":
        rig.skip(Outcome.SKIPPED, "this card has no e4m3fnuz")
    check(rig, *call)


test_seeded = seeded_test(MATMUL, 12)
test_any_product_matches_the_oracle = property_test(matches_the_oracle(MATMUL))
