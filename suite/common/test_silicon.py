"""What only silicon shows. Every operation meets each of these on each kind of step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest

from infercts.harness.cases.rig import Rig
from infercts.protocol import SUBJECT_OF, Condition
from suite.common.case import ServingCase
from suite.common.endurance import endurance_of, shapes_of
from suite.common.operation import Operation, check, context_of
from suite.families import OPERATIONS, parameter

LAUNCHES = 20_000  # plain ones of each operation; as many again come from graphs
_LAUNCHES_ALONE = 4096


def _steps(*conditions: Condition) -> Iterator[Any]:
    for name, operation in OPERATIONS.items():
        for kind, case in operation.kinds_of_step().items():
            for condition in conditions:
                if condition in (about := case.but(also=(condition,))).conditions:
                    label = "-".join([name, kind, *[condition.value] * (len(conditions) > 1)])
                    yield parameter(label, operation, about)


def _ragged(rig: Rig, operation: Operation[Any], case: ServingCase) -> ServingCase:
    """Unless the backend's scope leaves those sizes out."""
    ragged: ServingCase = operation.ragged(case)
    return ragged if operation.fits(ragged, context_of(rig, operation.name)) else case


each_operation = pytest.mark.parametrize(
    "operation",
    [
        pytest.param(operation, id=name, marks=getattr(pytest.mark, SUBJECT_OF[name]))
        for name, operation in OPERATIONS.items()
    ],
)


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "case"), list(_steps(Condition.UNMAPPED_EDGES)))
def test_unmapped_edges(rig: Rig, operation: Operation[Any], case: ServingCase) -> None:
    """With padding behind the real rows, and then with real rows at the very edges."""
    check(rig, operation, case.but(off=(Condition.GRAPH,)))
    bare = case.but(off=(Condition.GRAPH, Condition.PADDING, Condition.EMPTY_REQUESTS))
    check(rig, operation, _ragged(rig, operation, bare))


@pytest.mark.silicon
@pytest.mark.parametrize(
    ("operation", "case"),
    list(_steps(Condition.LATE_WRITER, Condition.SIDE_STREAM, Condition.BUSY_CARD)),
)
def test_timing(rig: Rig, operation: Operation[Any], case: ServingCase) -> None:
    case = case.but(off=(Condition.HUGE_OFFSETS, Condition.GRAPH))
    check(rig, operation, _ragged(rig, operation, case))


@pytest.mark.silicon
@pytest.mark.parametrize(("operation", "case"), list(_steps(Condition.GRAPH)))
def test_replays(rig: Rig, operation: Operation[Any], case: ServingCase) -> None:
    check(rig, operation, case.but(off=(Condition.HUGE_OFFSETS,)))


@pytest.mark.silicon
@pytest.mark.endurance
@each_operation
def test_endurance(rig: Rig, operation: Operation[Any]) -> None:
    shapes = shapes_of(rig, operation)
    with endurance_of(rig, operation) as endurance:
        for shape in shapes:
            run = partial(endurance.for_launches, -(-LAUNCHES // len(shapes)))
            check(rig, operation, shape, run=run)


@pytest.mark.silicon
@pytest.mark.alone
@each_operation
def test_driver_memory(rig: Rig, operation: Operation[Any]) -> None:
    """The driver may count only for the whole card, so this case has that to itself."""
    with endurance_of(rig, operation) as endurance:
        run = partial(endurance.alone, _LAUNCHES_ALONE)
        check(rig, operation, shapes_of(rig, operation)[0], run=run)
