"""Property-based cases: Hypothesis draws and shrinks, and the smallest failure is reported."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import hypothesis
import msgspec
from hypothesis import strategies

from infercts.harness.rig import CaseFailure, Rig
from infercts.results.records import Outcome

Case = TypeVar("Case")
Chooser = Callable[[Sequence[Any]], Any]  # picks one; shrinking moves toward the first
_SHRINK_SECONDS = 10


def explore(
    rig: Rig, kind: type[Case], draw: Callable[[Chooser], Case], check: Callable[[Case], None]
) -> None:
    """`check` drawn cases, or only the --example that an earlier failure printed."""
    if rig.run.example is not None:
        try:
            case = msgspec.json.decode(rig.run.example, type=kind)
        except msgspec.DecodeError as problem:
            rig.skip(Outcome.NOT_RUN, f"--example is no {kind.__name__}: {problem}")
        rig.rerun_options = [_example_option(case)]
        _announce(rig, case)
        check(case)
        return

    failures: dict[Case, CaseFailure] = {}
    smallest: list[Case] = []
    deadline = float("inf")

    @hypothesis.seed(rig.seed)
    @hypothesis.given(strategies.data())
    def search(data: strategies.DataObject) -> None:
        nonlocal deadline
        case = draw(lambda options: data.draw(strategies.sampled_from(options)))
        if case not in failures and time.monotonic() < deadline:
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
    with suppress(CaseFailure):
        search()
    rig.searching = False
    for case in smallest:
        rig.rerun_options = [_example_option(case)]
        if not rig.run.machine.is_broken():
            _announce(rig, case)
            check(case)  # again, for the diagnosis
        raise failures[case]


def _announce(rig: Rig, case: Any) -> None:
    """So that a crash or a hang names this input. Each input has a case's time."""
    rig.run.watchdog.tell(example=msgspec.json.encode(case).decode())
    rig.run.watchdog.watch_afresh()


def _example_option(case: Any) -> str:
    return f"--example={msgspec.json.encode(case).decode()}"
