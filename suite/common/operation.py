"""The record of an operation, from which all its kinds of case come, and how a case is checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic

from infercts.harness.cases.explore import Chooser
from infercts.harness.cases.rig import Rig
from infercts.harness.cases.running import Run
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step, Steps
from infercts.models import Shapes
from infercts.protocol import OPERATIONS, Condition, Needs, Scope
from infercts.results.records import Outcome
from suite.common.axes import Axis, Change, Crossing
from suite.common.case import Case, Context
from suite.common.drawing import REDRAW
from suite.common.inputs import inputs_of
from suite.common.workloads import Workload

_MOST_DRAWS = 20
_REDRAWS = 2  # for the replays of a case that is about graphs
# For compile shapes. AMD's compiler specialises on storage below 2 GiB.
SMALL_POOL = (Condition.STRIDED_CACHE,)
LARGE_POOL = (*SMALL_POOL, Condition.HUGE_OFFSETS)


def _not_opted_in(operation: str, needs: Needs, scope: Scope) -> str | None:
    for feature in OPERATIONS[operation].opt_in:
        if feature in needs.features and feature not in scope.opt_in:
            return f"the backend's {operation} does not opt in to {feature}"
    return None


@dataclass(frozen=True, kw_only=True)
class Scenario(Generic[Case]):
    """How a case becomes calls of the backend."""

    name: str  # of the operation that it tests
    # From a settled case and a seed: the inputs and right answers, which no condition changes.
    problem: Callable[[Case, int, Context], Any]
    steps: Callable[[Stage, Any, Context], Iterable[Step]]
    # Other operations that the steps call, with what a case asks of each.
    also_calls: Mapping[str, Callable[[Case], Needs]] = field(default_factory=dict)

    def steps_of(self, case: Case, seed: int, context: Context) -> Steps:
        problem = cache(lambda draw: self.problem(case, seed + case.seed + draw * REDRAW, context))
        return lambda stage: self.steps(stage, problem(stage.draw), context)

    def not_applicable(self, case: Case, context: Context) -> str | None:
        declined = _not_opted_in(self.name, case.needs, context.scope)
        return declined or case.unavailable_on(context.target)

    def fits(self, case: Case, context: Context) -> bool:
        case = case.settled(context)
        return not (self.not_applicable(case, context) or context.scope.leaves_out(case.needs))


@dataclass(frozen=True, kw_only=True)
class Operation(Scenario[Case]):
    """docs/adding-an-operation.md describes each field."""

    typical: Case  # small and ragged, with as few features as can be
    axes: Mapping[str, Axis]
    crossing: Crossing
    only_on: Mapping[str, str] = field(default_factory=dict)  # an axis's class, to its one target
    ragged: Change = lambda case: case  # to sizes that fill no tile, where `typical`'s do
    draw: Callable[[Chooser, Context], Case]  # serves both seeds and Hypothesis
    compile_shapes: Mapping[str, Case]  # a quick rehearsal builds only the first
    workloads: Mapping[str, Workload[Case]]
    of_model: Callable[[Shapes], Iterable[tuple[str, Case]]]
    workloads_of_model: Callable[[Shapes], Iterable[tuple[str, Workload[Case]]]] = lambda _: ()
    unit_tests: Sequence[Case]  # what a kernel's own tests would try; the fault campaign's baseline

    def with_feature(self, feature: str) -> Case:
        (change,) = (axis[feature] for axis in self.axes.values() if feature in axis)
        changed: Case = change(self.typical)
        return changed

    def kinds_of_step(self) -> dict[str, Case]:
        """`typical` in each class of the axis "step", or else of the first, made ragged."""
        if "step" in self.axes:
            return {name: change(self.typical) for name, change in self.axes["step"].items()}
        sizes = next(iter(self.axes.values()))
        return {name: self.ragged(change(self.typical)) for name, change in sizes.items()}

    def drawn(self, rig: Rig, choose: Chooser, **options: Any) -> Case:
        """`draw` keeps to the scope's features and lists. A case beyond a limit is drawn again."""
        context = context_of(rig, self.name)
        for _ in range(_MOST_DRAWS):
            if self.fits(case := self.draw(choose, context, **options), context):
                break
        return case


def one_step(step: Callable[[Stage, Any, Context], Step]) -> Callable[..., list[Step]]:
    return lambda stage, problem, context: [step(stage, problem, context)]


def context_of(rig: Rig, operation: str) -> Context:
    return Context(rig.backend, rig.scope(operation), rig.target)


def check(
    rig: Rig,
    scenario: Scenario[Case],
    case: Case,
    *,
    large: bool = False,
    smaller: Case | None = None,
    run: Run | None = None,
) -> None:
    """Under the interpreter a large case gives way to `smaller`, or else is skipped."""
    context = context_of(rig, scenario.name)
    case, conditions = case.settled(context), case.conditions
    rig.require(scenario.name)
    if reason := scenario.not_applicable(case, context):
        rig.skip(Outcome.NOT_APPLICABLE, reason)
    for reason in filter(None, map(rig.machine.lacks, case.also)):
        rig.skip(Outcome.NOT_APPLICABLE, reason)
    for other, needs in scenario.also_calls.items():
        rig.require(other, needs(case))
        if reason := _not_opted_in(other, needs(case), rig.scope(other)):
            rig.skip(Outcome.NOT_APPLICABLE, reason)
        conditions = rig.applicable(other, conditions)
    rig.require(scenario.name, case.needs)
    rig.inputs = inputs_of(case)
    steps = scenario.steps_of(case, rig.seed, context)
    instead = partial(check, rig, scenario, smaller) if smaller else None
    large, redraws = large or case.is_large, _REDRAWS * (Condition.GRAPH in case.also)
    rig.trial(
        scenario.name,
        case,
        steps,
        conditions,
        large=large,
        smaller=instead,
        redraws=redraws,
        run=run,
    )
