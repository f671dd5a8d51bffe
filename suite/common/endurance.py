"""What the cases share that launch an operation for a long time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infercts.harness.cases.endurance import Endurance
from infercts.harness.cases.rig import Rig
from infercts.protocol import Condition
from suite.common.case import Case
from suite.common.operation import Operation, context_of


def shapes_of(rig: Rig, operation: Operation[Case]) -> list[Case]:
    """Each kind of step that is in the backend's scope; or if none is, one that will say so."""
    kinds = [x.but(off=(Condition.HUGE_OFFSETS,)) for x in operation.kinds_of_step().values()]
    context = context_of(rig, operation.name)
    return [case for case in kinds if operation.fits(case, context)] or kinds[:1]


@contextmanager
def endurance_of(rig: Rig, operation: Operation[Any]) -> Iterator[Endurance]:
    """Its counts go into the case's record, whether that passes or not."""
    endurance = Endurance(
        machine=rig.machine,
        plans_anew=Condition.GRAPH in rig.scope(operation.name).without,
        still_alive=rig.setup.watchdog.watch_afresh,
    )
    try:
        yield endurance
    finally:
        rig.figures |= endurance.tally.figures()
