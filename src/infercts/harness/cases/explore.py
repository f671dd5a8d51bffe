"""Property-based cases: Hypothesis draws and shrinks, and the smallest failure is reported."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import hypothesis
import msgspec
from hypothesis import strategies

from infercts.harness.cases.rig import CaseFailure, Rig
from infercts.results.records import Example, Outcome

Input = TypeVar("Input")
Chooser = Callable[[Sequence[Any]], Any]  # picks one; shrinking moves toward the first
_SHRINK_SECONDS = 10


@dataclass(frozen=True)
class Property(Generic[Input]):
    input_type: type[Input]
    draw: Callable[[Rig, Chooser], Input]
    check: Callable[[Rig, Input], None]

    def read(self, text: str | bytes) -> Input:
        """An input from JSON. Not strictly, since a saved failure's numbers are read as text."""
        try:
            return msgspec.json.decode(text, type=self.input_type, strict=False)
        except msgspec.DecodeError as problem:
            raise ValueError(f"the input is no {self.input_type.__name__}: {problem}") from None


class _OutOfTime(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


def explore(rig: Rig, prop: Property[Input]) -> None:
    """Checks drawn inputs, or only the --example that an earlier failure printed."""
    if (example := rig.setup.example) is not None:
        rig.rerun_options = [f"--example={example}"]
        try:
            given = prop.read(example)
        except ValueError as problem:
            rig.skip(Outcome.NOT_RUN, str(problem))
        rig.example = Example(seed=rig.seed, target=rig.target.name, input=json.loads(example))
        prop.check(rig, given)
        return

    failures: dict[Input, CaseFailure] = {}
    smallest: list[Input] = []
    budget, deadline = rig.setup.time_budget, float("inf")
    end_of_budget = time.monotonic() + budget if budget else deadline
    rig.figures["examples"] = 0

    @hypothesis.seed(rig.seed + (rig.setup.search_seed or 0))
    @hypothesis.settings(max_examples=sys.maxsize if budget else hypothesis.settings().max_examples)
    @hypothesis.given(strategies.data())
    def search(data: strategies.DataObject) -> None:
        nonlocal deadline
        case = prop.draw(rig, lambda options: data.draw(strategies.sampled_from(options)))
        if time.monotonic() > end_of_budget and rig.figures["examples"] and not failures:
            raise _OutOfTime
        if case not in failures and time.monotonic() < deadline:
            rig.figures["examples"] += 1
            try:
                _announce(rig, case)
                prop.check(rig, case)
            except CaseFailure as failure:
                failures[case] = failure
                # A broken device fails every input, and shrinking would blame an innocent one.
                allowed = 0 if rig.machine.is_broken() else _SHRINK_SECONDS
                deadline = min(deadline, time.monotonic() + allowed)
        if case in failures:
            smallest[:] = [case]  # Hypothesis replays its smallest failure last
            raise CaseFailure

    rig.diagnoses = False
    with suppress(CaseFailure, _OutOfTime):
        search()
    rig.diagnoses = rig.setup.diagnoses
    for case in smallest:
        _announce(rig, case)
        if not rig.machine.is_broken():
            prop.check(rig, case)  # again, for the diagnosis
        raise failures[case]


def _announce(rig: Rig, case: Any) -> None:
    """So that a failure, a crash or a hang names this input. Each input has a case's time."""
    rig.example = Example(seed=rig.seed, target=rig.target.name, input=msgspec.to_builtins(case))
    rig.rerun_options = [rig.example.option]
    rig.setup.watchdog.tell(example=msgspec.json.encode(rig.example))
    rig.setup.watchdog.watch_afresh()
