"""What a case holds: the backend under test, and the means to run steps against it."""

import gc
import hashlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

import pytest
import torch

from infercts.harness.cases import booking, edges
from infercts.harness.cases.booking import NoRoom, NotBooked
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.clues import clues_of
from infercts.harness.cases.diagnosis import describe_error, explain, names, needed_conditions
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.launches import watching_launches
from infercts.harness.cases.reproducers.saving import Reproducer
from infercts.harness.cases.running import Run, run_steps
from infercts.harness.cases.setup import Setup
from infercts.harness.cases.stage import ODD_TURNS, Stage
from infercts.harness.cases.steps import Steps
from infercts.protocol import Condition, Needs, Scope, Unsupported
from infercts.protocol.conditions import DEFAULT_CONDITIONS, Conditions, possible
from infercts.results.builds import Build
from infercts.results.records import Clues, Combinations, Evidence, Example, FailureKind, Outcome

Result = TypeVar("Result")
_REFUSALS = Unsupported, pytest.skip.Exception, pytest.xfail.Exception
_UNTRIED = "The device is left in an error state, so no serving condition was tried alone."
_TRIES_FOR_ROOM = 10  # with the whole card booked, a second apart
_SPARE_BYTES = 2**30  # for the tensors that a case has yet to allocate


class _TooLarge(BaseException):
    """Not an Exception, which a backend might catch."""


class CaseFailure(AssertionError):
    """A backend failed a case. The message says all; no traceback is shown."""

    def __init__(self, message: str = "", kind: FailureKind = FailureKind.WRONG_RESULT) -> None:
        super().__init__(message)
        self.kind = kind
        self.clues: Clues | None = None


class Rig:
    def __init__(self, setup: Setup, case_id: str) -> None:
        self.setup, self.machine, self.device = setup, setup.machine, setup.machine.device
        self.backend = IsolatedBackend(setup.backend.implementation)
        self.target, self.case_id = setup.target, case_id
        # From the case's id, so that inputs do not depend on what else runs, or in what order.
        name = f"{setup.seed} {case_id}".encode()
        self.seed = int.from_bytes(hashlib.sha256(name).digest()[:4], "little")
        self.diagnoses = setup.diagnoses
        self.rerun_options: list[str] = []
        # For the case's record.
        self.operation: str | None = None
        self.traits: dict[str, str] = {}  # a crossing's class on each axis
        self.group: str | None = None  # of a timed workload
        self.crossed: Combinations | None = None
        self.inputs = ""  # of the case that was checked last
        self.evidence = Evidence.SILICON if setup.machine.card else Evidence.CPU
        self.bound_used: float | None = None
        self.kernels: set[str] = set()  # the Triton kernels that the backend launched
        self.builds: list[Build] = []
        self.figures: dict[str, float] = {}
        self.example: Example | None = None  # the input that a property tried last
        self.skipped_as = Outcome.SKIPPED
        self._size = 0  # bytes of the last attempt's tensors
        self._suspected: str | None = None

    def skip(self, outcome: Outcome, reason: str) -> NoReturn:
        self.skipped_as = outcome
        pytest.skip(reason)

    def scope(self, operation: str) -> Scope:
        """That of an operation which the backend lacks allows anything: `require` ends the case."""
        return self.setup.backend.scopes.get(operation, Scope())

    def require(self, operation: str, needs: Needs | None = None) -> None:
        """Records that the case is about this operation, and ends it if it is out of scope."""
        self.operation, backend = operation, self.setup.backend
        if operation not in backend.scopes:
            absent = f"the backend has no {operation}"
            self.skip(Outcome.OUT_OF_SCOPE, backend.explained(absent, [operation]))
        if outside := needs and self.scope(operation).leaves_out(needs):
            narrow = f"the backend's {operation} leaves out {', '.join(outside)}"
            self.skip(Outcome.OUT_OF_SCOPE, backend.explained(narrow, outside))

    def applicable(self, operation: str, conditions: Conditions) -> Conditions:
        """Those that the options, the operation's scope and this machine leave on."""
        allowed = self.setup.backend.allowed(operation, conditions - self.setup.without)
        offered = (condition for condition in allowed if not self.machine.lacks(condition))
        return possible(offered, on_gpu=self.machine.card is not None)

    def suspect(self, cause: str | None) -> None:
        """What it would mean if the device faulted or the process died from now on."""
        self._suspected = cause
        self.setup.watchdog.tell(suspected=cause)

    def is_interpreted(self) -> bool:
        return not self.machine.card and self.operation in self.setup.triton_operations

    def trial(
        self,
        operation: str,
        case: object,
        steps: Steps,
        conditions: Conditions,
        *,
        large: bool = False,
        smaller: Callable[[], None] | None = None,
        redraws: int = 0,
        run: Run | None = None,
    ) -> None:
        """Runs and checks the steps, under the conditions that apply. A failure prints `case`.

        Under the interpreter a `large` case gives way to `smaller`, or else is skipped. A graph
        is also replayed on so many `redraws`. `run` takes the place of the usual launches.
        """
        self.require(operation)
        setup, conditions = self.setup, self.applicable(operation, conditions)
        usual = partial(run_steps, witness=self, redraws=redraws)
        attempt = partial(self._attempt, run or usual, steps)
        must_not_interpret = large and not self.machine.card and not setup.interprets_large_cases

        reproducer = Reproducer(self, operation, case, steps, partial(self._attempt, usual))

        def skip_if_interpreted() -> None:
            if must_not_interpret and operation in setup.triton_operations:
                raise _TooLarge

        def notice_launch(kernel: str) -> None:
            self.kernels.add(kernel)
            setup.triton_operations.add(operation)
            skip_if_interpreted()

        try:
            skip_if_interpreted()
            with watching_launches(notice_launch), setup.watchdog.calling(operation):
                reproducer.run_ahead(conditions)
                checks = attempt(conditions)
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
            what = str(problem) if is_wrong else describe_error(problem)
            kind = FailureKind.WRONG_RESULT if is_wrong else FailureKind.ERROR
            clues = clues_of(problem, self._size)
        else:
            assert checks, "a case with no step cannot fail"
            used = [fraction for fraction in (*checks, self.bound_used) if fraction is not None]
            self.bound_used = max(used, default=None)
            return
        # Outside the handlers, so that the first attempt's memory is free again.
        if what is None and smaller:
            smaller()
        else:
            diagnosis = "" if run else self._diagnose(attempt, conditions, clues)
            saved = reproducer.save(conditions, clues, str(what))
            failure = CaseFailure(f"{case}\n{what}\n{diagnosis}".rstrip() + saved, kind)
            failure.clues = clues
            raise failure

    def _stages(self, conditions: Conditions) -> list[Callable[[], Stage]]:
        """One for each turn. In later ones rows are outermost, and the farthest must be real."""
        later = [conditions - {Condition.PADDING}] * (ODD_TURNS - 1)
        turns = [conditions, *later] if Condition.ODD_STRIDES in conditions else [conditions]
        turns *= len(edges.SIDES) if Condition.UNMAPPED_EDGES in conditions else 1
        return [partial(Stage, on, self.device, self.seed, n) for n, on in enumerate(turns)]

    def _attempt(self, run: Run, steps: Steps, conditions: Conditions) -> list[float | None]:
        def take(new_stage: Callable[[], Stage]) -> list[float | None]:
            edges.free_unused()
            stage = new_stage()
            try:
                return list(run(stage, steps))
            finally:
                self._size = sum(buffer.size for buffer in stage.buffers.values())

        turns = [self.when_there_is_room(partial(take, new)) for new in self._stages(conditions)]
        return [fraction for checks in turns for fraction in checks]

    def when_there_is_room(self, work: Callable[[], Result]) -> Result:
        """If the card's memory runs out, the work starts again once it has booked enough."""
        shortages = 0
        while self.machine.card and shortages < _TRIES_FOR_ROOM:
            torch.cuda.empty_cache()
            try:
                return work()
            except NotBooked as shortage:
                needed: float = shortage.size + _SPARE_BYTES
            except torch.OutOfMemoryError:  # the backend's own tensors, or another program's
                needed, shortages = math.inf, shortages + 1
            gc.collect()
            torch.cuda.empty_cache()
            with self.setup.watchdog.building():  # waiting is no hang
                booking.own.wait_for(needed)
            time.sleep(shortages > 1)
        return work()

    def _diagnose(
        self, attempt: Callable[[Conditions], object], conditions: Conditions, clues: Clues
    ) -> str:
        def fails(under: Conditions) -> bool:
            try:
                attempt(possible(under, on_gpu=self.machine.card is not None))
            except (*_REFUSALS, NoRoom):
                return False
            except Exception:
                return True
            return False

        if self._suspected and self.machine.is_broken():
            clues.needs = [Condition.UNMAPPED_EDGES.value]
            return self._suspected
        if self._suspected:  # it was an ordinary exception
            self.suspect(None)
        if not self.diagnoses:
            return ""
        if not self.machine.is_broken():
            needed = needed_conditions(fails, conditions, self.setup.last_diagnosis)
            if not self.machine.is_broken():
                self.setup.last_diagnosis, clues.needs = needed, names(needed)
                return explain(needed)
        own = "".join(f" The case adds {name}." for name in names(conditions - DEFAULT_CONDITIONS))
        return f"{_UNTRIED}{own}"
