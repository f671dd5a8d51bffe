"""What a case holds: the backend under test, and the way to put it on trial."""

import gc
import hashlib
import sys
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import pytest
import torch

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.diagnosis import Conditions, explain, needed_conditions
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.launches import watching_launches
from infercts.harness.cases.memory import NoRoom
from infercts.harness.cases.stage import ODD_TURNS, Stage
from infercts.harness.session.run import RUN
from infercts.protocol import Condition, Scope, Unsupported
from infercts.protocol.conditions import possible
from infercts.results.builds import Build
from infercts.results.records import Evidence, Example, FailureKind, Outcome

Result = TypeVar("Result")
Attempt = Callable[[Stage], float | None]
_REFUSALS = Unsupported, pytest.skip.Exception, pytest.xfail.Exception
_TRIES_FOR_ROOM = 20  # a second apart, while other workers free the card's memory


class _TooLarge(BaseException):
    """Not an Exception, which a backend might catch."""


class CaseFailure(AssertionError):
    """A backend failed a case. The message says all; no traceback is shown."""

    def __init__(self, message: str = "", kind: FailureKind = FailureKind.WRONG_RESULT) -> None:
        super().__init__(message)
        self.kind = kind


class Rig:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self.run = item, item.config.stash[RUN]
        self.backend = IsolatedBackend(self.run.backend.implementation)
        self.device = self.run.machine.device
        self.target = self.run.target
        # From the case's name, so that inputs do not depend on what else runs, or in what order.
        name = f"{self.run.seed} {item.nodeid}".encode()
        self.seed = int.from_bytes(hashlib.sha256(name).digest()[:4], "little")
        self.searching = False  # Hypothesis is looking for a failure, and wants no diagnosis
        self.rerun_options: list[str] = []
        # For the case's record.
        self.operation: str | None = None
        self.evidence = Evidence.SILICON if self.run.machine.card else Evidence.CPU
        self.bound_used: float | None = None
        self.kernels: set[str] = set()  # the Triton kernels that the backend launched
        self.builds: list[Build] = []
        self.figures: dict[str, float] = {}
        self.example: Example | None = None  # the input that a property tried last
        self.skipped_as = Outcome.SKIPPED

    def skip(self, outcome: Outcome, reason: str) -> NoReturn:
        self.skipped_as = outcome
        pytest.skip(reason)

    def scope(self, operation: str) -> Scope:
        """The operation's scope. The case ends here if the backend lacks the operation."""
        self.operation = operation
        if operation not in self.run.backend.scopes:
            absent = f"the backend has no {operation}"
            self.skip(Outcome.OUT_OF_SCOPE, self.run.backend.explained(absent, [operation]))
        return self.run.backend.scopes[operation]

    def require_in_scope(self, outside: Collection[str]) -> None:
        if listed := ", ".join(outside):
            narrow = f"the backend's {self.operation} leaves out {listed}"
            self.skip(Outcome.OUT_OF_SCOPE, self.run.backend.explained(narrow, outside))

    def trial(
        self,
        case: Any,
        attempt: Attempt,
        conditions: Conditions,
        *,
        large: bool = False,
        smaller: Callable[[], None] | None = None,
    ) -> None:
        """Run `attempt` on a stage with those conditions that apply here. `case` is for show.

        Under the interpreter a `large` case gives way to `smaller`, or else is skipped.
        """
        operation = self.operation
        assert operation, "a case asks for its operation's scope first"
        conditions = self.run.backend.allowed(operation, conditions - self.run.without)
        on_cpu = self.run.machine.card is None
        conditions = possible(conditions, on_gpu=not on_cpu)

        def skip_if_interpreted() -> None:
            if large and on_cpu and operation in self.run.triton_operations:
                raise _TooLarge

        def notice_launch(kernel: str) -> None:
            self.kernels.add(kernel)
            self.run.triton_operations.add(operation)
            skip_if_interpreted()

        try:
            skip_if_interpreted()
            with watching_launches(notice_launch), self.run.watchdog.calling(operation):
                share = self._attempt(attempt, conditions)
        except _TooLarge:
            if smaller is None:
                self.skip(Outcome.SKIPPED, "too large for Triton's interpreter")
            what = None
        except NoRoom as shortage:
            self.skip(Outcome.SKIPPED, str(shortage))
        except _REFUSALS as refusal:
            self.skip(Outcome.UNSUPPORTED, f"{operation} refused input in its scope: {refusal}")
        except Exception as problem:
            is_wrong = isinstance(problem, Mismatch)
            what = str(problem) if is_wrong else _describe(problem)
            kind = FailureKind.WRONG_RESULT if is_wrong else FailureKind.ERROR
        else:
            if share is not None:
                self.bound_used = max(share, self.bound_used or 0.0)
            return
        # Outside the handlers, so that the first attempt's memory is free again.
        if what is None and smaller:
            smaller()
        else:
            raise CaseFailure(f"{case}\n{what}\n{self._diagnose(attempt, conditions)}", kind)

    def _attempt(self, attempt: Attempt, conditions: Conditions) -> float | None:
        def take(turn: int) -> float | None:
            # In later turns rows are outermost, and the farthest must be real.
            under = conditions - {Condition.PADDING} if turn else conditions
            return attempt(Stage(under, self.device, self.seed, turn))

        turns = range(ODD_TURNS if Condition.ODD_STRIDES in conditions else 1)
        shares = [self.when_there_is_room(partial(take, turn)) for turn in turns]
        return max((share for share in shares if share is not None), default=None)

    def when_there_is_room(self, work: Callable[[], Result]) -> Result:
        """Workers share the card, and their pools differ in size."""
        for _ in range(_TRIES_FOR_ROOM if self.run.machine.card else 0):
            torch.cuda.empty_cache()
            with suppress(torch.OutOfMemoryError):
                return work()
            gc.collect()
            torch.cuda.empty_cache()
            time.sleep(1)
        return work()

    def _diagnose(self, attempt: Attempt, conditions: Conditions) -> str:
        def fails(under: Conditions) -> bool:
            try:
                self._attempt(attempt, under)
            except (*_REFUSALS, NoRoom):
                return False
            except Exception:
                return True
            return False

        if self.searching:
            return ""
        if not self.run.machine.is_broken():
            needed = needed_conditions(fails, conditions, self.run.last_diagnosis)
            if not self.run.machine.is_broken():
                self.run.last_diagnosis = needed
                return explain(needed)
        return "The device is left in an error state, so no serving condition was tried alone."


def _describe(problem: Exception) -> str:
    """The exception, and the lines of the backend that led to it."""
    while problem.__cause__ is not None and isinstance(problem.__cause__, Exception):
        problem = problem.__cause__
    frames = traceback.extract_tb(problem.__traceback__)
    own = [f for f in frames if not any(p in f.filename for p in ("/harness/", "/triton/"))]
    lines = [f"  {_shortest(frame.filename)}:{frame.lineno}: {frame.line}" for frame in own[-3:]]
    return "\n".join([f"{type(problem).__name__}: {problem}", *lines])


def _shortest(filename: str) -> str:
    """From its package on, so that a failure reads alike on every machine."""
    path = Path(filename)
    names = [str(path.relative_to(root)) for root in sys.path if root and path.is_relative_to(root)]
    return min(names, key=len, default=filename)
