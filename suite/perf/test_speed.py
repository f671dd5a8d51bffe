"""Each kernel at serving shapes: right, and then no slower than the floor and its record allow."""

import math
import time

import pytest
import torch

from infercts.backends import DEFAULT_BACKEND
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import Condition
from infercts.results.records import Outcome
from suite.perf import limits
from suite.perf.ceilings import ceilings
from suite.perf.shapes import WORKLOADS
from suite.perf.timing import time_launches
from suite.perf.workload import Bench

pytestmark = pytest.mark.silicon

_MOST_LAUNCHES, _INPUT_BYTES, _REPLAY_SECONDS = 32, 2**30, 0.1
_TRIES = 3  # something else may have held the card for a moment


def checked_bench(rig, workload):
    scope = rig.scope(workload.operation)
    rig.require_in_scope(workload.outside(scope))
    if getattr(getattr(workload, "case", None), "fp8", False) and not rig.target.fp8:
        rig.skip(Outcome.NOT_APPLICABLE, f"{rig.target.arch} has no fp8")

    def attempt(_):
        launch, check = workload.prepare(Bench(rig, scope))
        check(launch())

    rig.trial(type(workload).__name__, attempt, frozenset())
    return Bench(rig, scope)


def test_result(rig, workload):
    """Beside other cases, so a `perf` case finds its kernels built."""
    checked_bench(rig, workload)


def warm_launches(bench, workload):
    """On inputs of their own. A slow backend gets fewer."""
    launches, quickest = [], math.inf
    most = max(2, min(_MOST_LAUNCHES, _INPUT_BYTES // workload.work[0]))
    while len(launches) < most:
        launches.append(workload.prepare(bench)[0])
        torch.cuda.synchronize()
        began = time.perf_counter()
        launches[-1]()
        torch.cuda.synchronize()
        quickest = min(quickest, time.perf_counter() - began)  # the host may pause in any one
        if len(launches) > 1 and len(launches) * quickest > _REPLAY_SECONDS:
            break
    return launches


@pytest.mark.perf
def test_speed(request, rig, name, workload):
    bench = checked_bench(rig, workload)
    card = rig.when_there_is_room(ceilings)
    floor = card.floor(*workload.work)
    captured = workload.is_captured and Condition.GRAPH.value not in bench.scope.without
    launches = rig.when_there_is_room(lambda: warm_launches(bench, workload))
    rig.figures |= {"floor_microseconds": floor, "in_a_graph": captured, **card._asdict()}

    record = rig.run.speed_record(request.node.nodeid)
    is_stated = rig.run.backend.name == DEFAULT_BACKEND and name in WORKLOADS
    share = limits.least_share(rig.run.machine.card.target.name, name) if is_stated else None
    for _ in range(_TRIES):
        timing = time_launches(launches, captured=captured)
        rig.figures |= {"microseconds": timing.microseconds, "noise_microseconds": timing.noise}
        objection = record and limits.objection(rig.figures, record, share)
        if not objection and timing.noise <= limits.MOST_NOISE * timing.microseconds:
            break
    if objection:
        raise CaseFailure(objection)
