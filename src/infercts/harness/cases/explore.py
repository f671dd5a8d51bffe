"""Property-based cases: Hypothesis draws and shrinks, and the smallest failure is reported."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import hypothesis
import msgspec
from hypothesis import strategies

from infercts.harness.cases.rig import CaseFailure, Rig
from infercts.results.records import Example, Outcome

Case = TypeVar("Case")
Chooser = Callable[[Sequence[Any]], Any]  # picks one; shrinking moves toward the first
_SHRINK_SECONDS = 10


class _OutOfTime(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


def explore(
    rig: Rig, kind: type[Case], draw: Callable[[Chooser], Case], check: Callable[[Case], None]
) -> None:
    """`check` drawn cases, or only the --example that an earlier failure printed."""
    if rig.run.example is not None:
        check(_given(rig, kind, rig.run.example))
        return

    failures: dict[Case, CaseFailure] = {}
    smallest: list[Case] = []
    budget, deadline = rig.run.time_budget, float("inf")
    end_of_budget = time.monotonic() + budget if budget else deadline
    rig.figures["examples"] = 0

    @hypothesis.seed(rig.seed + (rig.run.search_seed or 0))
    @hypothesis.settings(max_examples=sys.maxsize if budget else hypothesis.settings().max_examples)
    @hypothesis.given(strategies.data())
    def search(data: strategies.DataObject) -> None:
        nonlocal deadline
        case = draw(lambda options: data.draw(strategies.sampled_from(options)))
        if time.monotonic() > end_of_budget and rig.figures["examples"] and not failures:
            raise _OutOfTime
        if case not in failures and time.monotonic() < deadline:
            rig.figures["examples"] += 1
            try:
                _announce(rig, case)
                check(case)
            except CaseFailure as failure:
                failures[case] = failure
                # A broken device fails every input, and shrinking would blame an innocent one.
                allowed = 0 if rig.run.machine.is_broken() else _SHRINK_SECONDS
                deadline = min(deadline, time.monotonic() + allowed)
        if case in failures:
            smallest[:] = [case]  # Hypothesis replays its smallest failure last
            raise CaseFailure

    rig.searching = True
    with suppress(CaseFailure, _OutOfTime):
        search()
    rig.searching = False
    for case in smallest:
        _announce(rig, case)
        if not rig.run.machine.is_broken():
            check(case)  # again, for the diagnosis
        raise failures[case]


def _given(rig: Rig, kind: type[Case], example: str) -> Case:
    rig.rerun_options = [f"--example={example}"]
    try:
        # Not strictly, since a saved failure's numbers are read as text.
        case = msgspec.json.decode(example, type=kind, strict=False)
        if strays := [name for name in msgspec.json.decode(example) if not hasattr(case, name)]:
            raise msgspec.DecodeError(f"it has no field `{strays[0]}`")
    except msgspec.DecodeError as problem:
        rig.skip(Outcome.NOT_RUN, f"the input is no {kind.__name__}: {problem}")
    return case


def _announce(rig: Rig, case: Any) -> None:
    """So that a failure, a crash or a hang names this input. Each input has a case's time."""
    rig.example = Example(seed=rig.seed, target=rig.target.name, input=msgspec.to_builtins(case))
    rig.rerun_options = [rig.example.option]
    rig.run.watchdog.tell(example=msgspec.json.encode(rig.example))
    rig.run.watchdog.watch_afresh()
