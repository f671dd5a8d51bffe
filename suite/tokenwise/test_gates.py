"""The gated activations, and the sigmoid gate before a sum."""

import pytest

from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import named
from suite.tokenwise.gates import ACTIVATION, ADD, CURVES, ActivationCase, AddCase

pytestmark = pytest.mark.tokenwise


@pytest.mark.parametrize("dtype", DTYPES)
@named("curve", CURVES)
def test_every_gate_value(rig, curve, dtype):
    case = ActivationCase(tokens=64, width=1024, every_value=True, dtype=dtype)
    check(rig, ACTIVATION, case.but(**curve))


def test_gpt_oss_layout(rig):
    case = ActivationCase(tokens=9, width=2880, interleaved=True)
    check(rig, ACTIVATION, case.but(**CURVES["gpt-oss-glu"]))


@named(
    "glu",
    {
        "all-three": {"alpha": 0.6, "beta": -0.3, "limit": 2.3},
        "no-limit": {"alpha": 2.0},
        "low-limit": {"limit": 1.5},
    },
)
def test_glu_that_no_model_has(rig, glu):
    """A kernel may have a model's numbers built in."""
    check(rig, ACTIVATION, ActivationCase(**glu))


@pytest.mark.parametrize("width", [1, 12, 288, 14336, 18432, 66_000])
def test_width(rig, width):
    check(rig, ACTIVATION, ActivationCase(tokens=3, width=width))


@named(
    "case",
    {
        "attention-output": AddCase(width=8192, gate="element-gate", addend=False),
        "shared-expert": AddCase(width=7168, gate="row-gate", addend=True),
    },
)
def test_gated_add(rig, case):
    check(rig, ADD, case.but(tokens=9))
