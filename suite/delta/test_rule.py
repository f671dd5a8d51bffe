"""The gated delta rule: its output, the states that it stores, and every other slot."""

import pytest

from suite.common.case import CONTIGUOUS
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.delta.batches import BATCHES, CROWDS, SERVING, STEPS
from suite.delta.case import RuleCase as Case
from suite.delta.operations import DELTA_RULE
from suite.naming import named

pytestmark = pytest.mark.delta

each_step = named("case", {step: Case(**fields) for step, fields in STEPS.items()})
PREFILL = Case(**STEPS["prefill"])
SMALL = {"heads": (1, 2), "head_size": (64, 32)}


@named("fields", BATCHES)
def test_batch(rig, fields):
    check(rig, DELTA_RULE, Case(**fields, heads=(1, 2)))


@named("fields", SERVING)
def test_serving(rig, fields):
    check(rig, DELTA_RULE, Case(**fields))


@named("fields", CROWDS)
def test_crowd(rig, fields):
    check(rig, DELTA_RULE, Case(**fields, **SMALL))


def test_more_heads_in_a_batch_than_a_grid_has_rows(rig):
    """65,535 is the limit of a CUDA grid's second and third dimension."""
    case = Case(step="decode", requests=((1, 9),) * 1030, heads=(16, 64), head_size=(16, 4))
    check(rig, DELTA_RULE, case)


@named(
    "case",
    {
        "around-a-chunk": Case(**BATCHES["prefills-around-64"], heads=(1, 2)),
        "three-keys": PREFILL.but(memories=3),
        "one-key-written-by-every-token": PREFILL.but(memories=1),
        "16-bit-state": PREFILL.but(half_state=True),
        "float16": PREFILL.but(dtype="float16"),
        "keys-of-96": PREFILL.but(head_size=(96, 192), heads=(1, 2)),
        "verify-on-a-16-bit-state": Case(**STEPS["verify"], half_state=True),
        "prefill-verify-decode": PREFILL.but(then=("verify", "verify", "decode"), heads=(1, 2)),
        "8K-tokens": Case(step="prefill", requests=((8200, 8201), (517, 517)), heads=(1, 2)),
        "66K-tokens": Case(
            step="prefill", requests=((66_000, 66_000),), heads=(1, 1), head_size=16
        ),
    },
)
def test_query_returns_the_last_value_of_its_key(rig, case):
    check(rig, DELTA_RULE, case.but(keys="memory"))


@each_step
@pytest.mark.parametrize("gates", ["extreme", "strong", "weak", "open", "closed"])
def test_gates(rig, case, gates):
    check(rig, DELTA_RULE, case.but(gates=gates))


def test_huge_gate_costs_the_next_request_no_precision(rig):
    check(rig, DELTA_RULE, PREFILL.but(requests=((1, 2), (70, 80)), gates="spike"))


def test_weak_decay_over_a_long_prefill(rig):
    check(rig, DELTA_RULE, PREFILL.but(requests=((4200, 4300),), gates="weak", **SMALL))


@named("requests", {"short": ((1, 1), (2, 3), (5, 5), (9, 12)), "long": ((150, 151),)})
def test_prefill_of_dense_keys(rig, requests):
    check(rig, DELTA_RULE, PREFILL.but(requests=requests, keys="normal"))


@each_step
@pytest.mark.parametrize("dtype", DTYPES)
@named("half_state", {"fp32-state": False, "16-bit-state": True})
def test_types(rig, case, half_state, dtype):
    check(rig, DELTA_RULE, case.but(dtype=dtype, half_state=half_state))


@each_step
@named("gain", {"above": 2.0**20, "below": 2.0**-30})
def test_values_outside_the_range_of_fp16(rig, case, gain):
    check(rig, DELTA_RULE, case.but(gain=gain, dtype="bfloat16", heads=(1, 2)))


@each_step
@named(
    "fields",
    {
        "16-and-32-heads": {"heads": (16, 32), "packed": True},
        "groups-of-3": {"heads": (4, 12), "scale": 1.0},
        "groups-of-8": {"heads": (16, 128), "head_size": (64, 32)},
        "80-by-48": {"heads": (3, 3), "head_size": (80, 48)},
        "256-by-64": {"heads": (1, 2), "head_size": (256, 64)},
    },
)
def test_heads(rig, case, fields):
    check(rig, DELTA_RULE, case.but(**fields, requests=case.requests[:2]))


@each_step
@named("fields", {"contiguous": {"off": CONTIGUOUS}, "at-huge-offsets": {"far": "inputs"}})
def test_inputs_that_are_views_of_one_row(rig, case, fields):
    check(rig, DELTA_RULE, case.but(packed=True, **fields))


def test_verified_token_with_slot_0_is_not_stored(rig):
    check(rig, DELTA_RULE, Case(**STEPS["verify"], unstored=True))


test_seeded = seeded_test(DELTA_RULE, 12)
test_any_steps_match_the_oracle = property_test(matches_the_oracle(DELTA_RULE))
