"""Each kernel at serving shapes: right, and then no slower than the floor and its record allow."""

import math
import time
from functools import partial

import pytest
import torch

from infercts.backends import DEFAULT_BACKEND
from infercts.harness.cases.rig import CaseFailure
from infercts.harness.cases.stage import Stage
from infercts.harness.session.run import RUN
from infercts.protocol import Condition
from suite.common.operation import Scenario, check, context_of, one_step
from suite.perf import limits
from suite.perf.ceilings import ceilings
from suite.perf.timing import time_launches

pytestmark = pytest.mark.silicon

_MOST_LAUNCHES, _INPUT_BYTES, _REPLAY_SECONDS = 32, 2**30, 0.1
_TRIES = 3  # something else may have held the card for a moment


def as_timed(operation, workload):
    """A scenario and its case, with no condition that would change a time but shuffled pages."""
    if workload.step:
        steps = one_step(workload.step)
        operation = Scenario(name=operation.name, problem=lambda case, *_: case, steps=steps)
    return operation, workload.case.under(Condition.SHUFFLED_PAGES)


def test_result(rig, operation, workload):
    """Beside other cases, so a `perf` case finds its kernels built."""
    rig.group = workload.group or operation.name
    check(rig, *as_timed(operation, workload))


def warm_launches(rig, operation, workload):
    """On inputs of their own. A slow backend gets fewer."""
    (scenario, case), context = as_timed(operation, workload), context_of(rig, operation.name)
    steps = scenario.steps_of(case.settled(context), 0, context)
    conditions = rig.applicable(operation.name, case.conditions)
    launches, quickest = [], math.inf
    most = max(2, min(_MOST_LAUNCHES, _INPUT_BYTES // workload.work.moved_bytes))
    while len(launches) < most:
        (step,) = steps(Stage(conditions, rig.device, seed=0))
        launches.append(partial(step.launch, step.plan()))
        torch.cuda.synchronize()
        began = time.perf_counter()
        launches[-1]()
        torch.cuda.synchronize()
        quickest = min(quickest, time.perf_counter() - began)  # the host may pause in any one
        if len(launches) > 1 and len(launches) * quickest > _REPLAY_SECONDS:
            break
    return launches


@pytest.mark.perf
def test_speed(request, rig, operation, workload):
    record = request.config.stash[RUN].speed_record(request.node.nodeid)
    measure(rig, operation, workload, record, request.config.option.ceilings)


def measure(rig, operation, workload, record, ceilings_folder=None):
    test_result(rig, operation, workload)
    card = rig.machine.card.target
    rig.figures |= rig.when_there_is_room(lambda: ceilings(card, workload.work, ceilings_folder))
    allowed = rig.setup.backend.allowed(operation.name, workload.case.conditions)
    captured = rig.figures["in_a_graph"] = Condition.GRAPH in allowed
    launches = rig.when_there_is_room(lambda: warm_launches(rig, operation, workload))
    is_builtin = rig.setup.backend.name == DEFAULT_BACKEND
    must_reach = limits.share_on(card, workload.must_reach) if is_builtin else None
    for _ in range(_TRIES):
        timing = time_launches(launches, captured=captured)
        rig.figures |= {"microseconds": timing.microseconds, "noise_microseconds": timing.noise}
        objection = record and limits.objection(rig.figures, record, must_reach)
        if not objection and timing.noise <= limits.MOST_NOISE * timing.microseconds:
            break
    if objection:
        raise CaseFailure(objection)
