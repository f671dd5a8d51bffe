"""The cases that every operation gets: each serving condition, and each of its features.

They are the core of the `smoke` tier, to which each folder's tiers.yaml adds.
"""

from collections.abc import Iterator
from typing import Any

import pytest

from infercts import protocol
from infercts.harness.cases.rig import Rig
from infercts.protocol import Condition
from suite.common.case import PLAIN, ServingCase
from suite.common.operation import Operation, check
from suite.families import OPERATIONS, parameter

pytestmark = pytest.mark.smoke


def _conditions() -> Iterator[Any]:
    choices: dict[str, dict[str, Any]] = {"default": {}, "plain": {"off": PLAIN}}
    choices |= {c.value: {"also": (c,)} for c in Condition if not c.traits.default}
    for name, operation in OPERATIONS.items():
        for label, fields in choices.items():
            needs_gpu = any(condition.traits.needs_gpu for condition in fields.get("also", ()))
            case = operation.typical.but(**fields)
            yield parameter(f"{name}-{label}", operation, case, *["silicon"] * needs_gpu)


def _features() -> Iterator[Any]:
    for name, operation in OPERATIONS.items():
        contract = protocol.OPERATIONS[name]
        for feature in contract.features + contract.opt_in:
            lists = [operation.only_on[feature]] if feature in operation.only_on else []
            yield parameter(f"{name}-{feature}", operation, operation.with_feature(feature), *lists)


@pytest.mark.parametrize(("operation", "case"), list(_conditions()))
def test_condition(rig: Rig, operation: Operation[Any], case: ServingCase) -> None:
    check(rig, operation, case)


@pytest.mark.parametrize(("operation", "case"), list(_features()))
def test_feature(rig: Rig, operation: Operation[Any], case: ServingCase) -> None:
    check(rig, operation, case)
