"""For every operation, a backend that breaks a condition fails, and the failure names it."""

from types import SimpleNamespace

import pytest
import torch

from infercts.backends import plain
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import Condition, Scope
from infercts.results.records import FailureKind
from suite.common.operation import check
from suite.families import OPERATIONS
from suite.indexer.case import DENSE, IndexerCase
from suite.indexer.pipeline import PIPELINE
from suite.naming import named
from suite.sconv.generation import GENERATION, Generation

pytestmark = pytest.mark.selftest

# The operation to break, and a scenario and a case that call it.
TYPICAL = {name: (name, operation, operation.typical) for name, operation in OPERATIONS.items()}
SEVERAL_CALLS = {
    "generation": ("sconv", GENERATION, Generation(steps=((2, 3), (1, 1)))),
    "pipeline": ("indexer_k_store", PIPELINE, IndexerCase(requests=((1, 70),), layers=DENSE, k=8)),
}
IN_PLACE = {"rope": 3, "top_k_top_p": 2}  # they write their first arguments, and only read this one


def first_input(arguments):
    first = arguments[0]
    return first if isinstance(first, torch.Tensor) else next(iter(vars(first).values()))


def first_byte(tensor, offset=0):
    """Of the element that lies so many places from the tensor's first."""
    start = (tensor.storage_offset() + offset) * tensor.element_size()
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, [1], [1])


def changes_an_input(right):
    def operation(*arguments):
        right(*arguments)
        first_byte(first_input(arguments[IN_PLACE.get(right.__name__, 0) :])).bitwise_not_()

    return operation


def writes_past_an_input(right):
    def operation(*arguments):
        right(*arguments)
        x = first_input(arguments)
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        first_byte(x, last + 1).fill_(0x55)

    return operation


def runs_once_on_a_buffer(right):
    seen = []

    def operation(*arguments):
        if not any(arguments[0] is first for first in seen):
            seen.append(arguments[0])
            right(*arguments)

    return operation


def waits_for_the_device(right):
    def operation(*arguments):
        first_byte(first_input(arguments)).item()
        right(*arguments)

    return operation


def uses_the_default_stream(right):
    def operation(*arguments):
        with torch.cuda.stream(torch.cuda.default_stream()):
            right(*arguments)

    return operation


def assert_caught(rig, broken, scenario, case, breaking, condition):
    functions = {name: getattr(plain, name) for name in OPERATIONS}
    functions[broken] = breaking(functions[broken])
    rig.backend = IsolatedBackend(SimpleNamespace(**functions))
    case = case if condition.traits.default else case.but(also=(condition,))
    with pytest.raises(CaseFailure, match=f"serving condition {condition.value};") as failure:
        check(rig, scenario, case)
    return failure.value.kind


@named("trial", TYPICAL | SEVERAL_CALLS)
@named(
    "fault",
    {
        "const-inputs": (changes_an_input, Condition.CONST_INPUTS),
        "guards": (writes_past_an_input, Condition.GUARDS),
    },
)
def test_stray_store_fails(rig_with, trial, fault):
    assert assert_caught(rig_with("torch"), *trial, *fault) is FailureKind.WRONG_RESULT


@named("trial", TYPICAL)
def test_stale_result_fails_under_reuse(rig_with, trial):
    assert_caught(rig_with("torch"), *trial, runs_once_on_a_buffer, Condition.REUSE)


@pytest.mark.silicon
@named("trial", TYPICAL)
def test_wait_for_the_device_fails_under_graph(rig_with, trial):
    rig = rig_with("torch", graph=True)
    rig.setup.backend.scopes[trial[0]] = Scope()
    assert assert_caught(rig, *trial, waits_for_the_device, Condition.GRAPH) is FailureKind.ERROR


@pytest.mark.silicon
@named("trial", TYPICAL)
def test_default_stream_fails_under_side_stream(rig_with, trial):
    assert_caught(rig_with("torch"), *trial, uses_the_default_stream, Condition.SIDE_STREAM)
