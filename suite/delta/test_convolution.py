"""The convolution before the delta rule: its output, and every element of the state."""

import pytest

from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.delta.batches import BATCHES, CROWDS, SERVING, STEPS
from suite.delta.case import ConvCase as Case
from suite.delta.operations import CAUSAL_CONV
from suite.naming import named

pytestmark = pytest.mark.delta

each_step = named("case", {step: Case(**fields) for step, fields in STEPS.items()})


@named("fields", BATCHES)
def test_batch(rig, fields):
    check(rig, CAUSAL_CONV, Case(**fields))


@named("fields", SERVING)
def test_serving(rig, fields):
    check(rig, CAUSAL_CONV, Case(**fields))


@named("fields", CROWDS | {"66K-tokens": {"step": "prefill", "requests": ((66_000, 66_001),)}})
def test_crowd(rig, fields):
    check(rig, CAUSAL_CONV, Case(**fields, channels=32))


@each_step
@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_range_of_the_type(rig, case, dtype):
    check(rig, CAUSAL_CONV, case.but(extreme=True, dtype=dtype))


@each_step
@named(
    "fields",
    {
        "silu-where-exp-overflows": {"silu": True, "gain": 100.0},
        "bias-alone": {"bias": True, "silu": False},
        "qwen": {"channels": 20_480, "bias": False, "silu": True},
        "columns-last": {"channels_last": False, "drafts": 3},
        "300-channels": {"channels": 300},
        "2-taps": {"taps": 2},
        "5-taps": {"taps": 5},
    },
)
def test_layer(rig, case, fields):
    check(rig, CAUSAL_CONV, case.but(**fields))


test_seeded = seeded_test(CAUSAL_CONV, 12)
test_any_steps_match_the_oracle = property_test(matches_the_oracle(CAUSAL_CONV))
