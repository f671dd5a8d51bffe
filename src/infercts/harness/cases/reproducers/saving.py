"""Decides which failures get a reproducer, writes it, and tries it."""

import hashlib
import itertools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from infercts.errors import InputError
from infercts.harness.cases.diagnosis import names
from infercts.harness.cases.isolation import backends_settings
from infercts.harness.cases.reproducers import script
from infercts.harness.cases.reproducers.program import NotSaved, Program
from infercts.harness.cases.reproducers.recording import Recording
from infercts.harness.cases.steps import Steps
from infercts.protocol import Condition, Unsupported
from infercts.protocol.conditions import Conditions
from infercts.results.files import write_whole
from infercts.results.privacy import HIDDEN, anonymous_text, switch_value
from infercts.results.records import Clues
from infercts.results.text import bounded, printable

if TYPE_CHECKING:
    from infercts.harness.cases.rig import Rig

MOST_CASES = 20
SCRIPT, TENSORS = "reproduce.py", "tensors.safetensors"
# A script has no graph, no second stream and no memory mappings of its own.
_SCRIPTED = frozenset(
    it for it in Condition if not it.traits.needs_gpu and it.value != "unmapped-edges"
)
_HEADING = """\
# Reproduces a failure that infercts found. It needs only torch and the backend:
#
#     python reproduce.py [BACKEND]
#
# BACKEND is module[:attribute] or a .py file. The script ends with an error while the fault is
# there. The case itself is the function `run`, at the end.
"""


@dataclass
class Reproducers:
    """The folder of --reproducers."""

    folder: Path
    writes_ahead: bool = False  # before each call, so that a crash or a GPU fault leaves one too
    smallest: dict[tuple[Any, ...], int] = field(default_factory=dict)  # saved, by likely cause


class Reproducer:
    """Of one case. `attempt` runs steps under conditions, and raises what they raise."""

    def __init__(
        self,
        rig: "Rig",
        operation: str,
        case: object,
        steps: Steps,
        attempt: Callable[[Steps, Conditions], object],
    ) -> None:
        # While a property searches, its failures are not final.
        self._shelf = rig.setup.reproducers if rig.diagnoses else None
        self._rig, self._backend, self._operation = rig, rig.setup.backend, operation
        self._steps, self._attempt, self._about = steps, attempt, [rig.case_id, case]
        self._folder: Path | None = None

    def run_ahead(self, conditions: Conditions) -> None:
        """What the case raises here is its failure, and its files stay."""
        if not self._shelf or not self._shelf.writes_ahead:
            return
        try:
            self._record(conditions, self._write)
        except NotSaved:
            pass
        except BaseException as end:
            if not isinstance(end, Exception) or isinstance(
                end, Unsupported | torch.OutOfMemoryError
            ):
                self.discard()  # the case is skipped, or interrupted
            raise
        self.discard()

    def save(self, conditions: Conditions, clues: Clues, what: str) -> str:
        """Returns a line to add to the failure's message, if a reproducer is wanted."""
        if not self._shelf:
            return ""
        if self._rig.machine.is_broken():
            if self._folder:
                return f"\nReproducer: {self._folder / SCRIPT} (untried, since the device failed)"
            return (
                "\nNo reproducer, since the device failed. Add --reproducers to the rerun command."
            )
        if clues.needs is not None:
            conditions = frozenset(map(Condition, clues.needs))
        cause = self._operation, clues.symptom, conditions
        self._about += [what, f"Serving conditions: {', '.join(names(conditions)) or 'none'}"]
        try:
            if clues.size >= self._shelf.smallest.get(cause, clues.size + 1):
                raise NotSaved("a case that is no larger and fails alike has one")
            program, problem = self._failing(conditions)
            self._try(self._write(program), problem)
        except NotSaved as reason:
            self.discard()
            return f"\nNo reproducer, since {reason}."
        self._shelf.smallest[cause] = clues.size
        return f"\nReproducer: {self._folder}{os.sep}{SCRIPT}"

    def discard(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def _record(self, conditions: Conditions, before_call: Callable[[Program], object]) -> None:
        self._recording = Recording(self._steps, before_call)
        self._rig.backend.witness = self._recording.call
        try:
            self._attempt(self._recording.steps, conditions & _SCRIPTED)
        finally:
            self._rig.backend.witness = None

    def _failing(self, conditions: Conditions) -> tuple[Program, type[Exception]]:
        try:
            self._record(conditions, lambda _: None)
        except Exception as problem:
            kind = AssertionError if isinstance(problem, AssertionError) else type(problem)
            return self._recording.program, kind
        if beyond := sorted(it.value for it in conditions - _SCRIPTED):
            raise NotSaved(f"a script cannot set up the serving condition {beyond[0]}")
        raise NotSaved("the case passed when it was run again")

    def _try(self, text: str, expected: type[Exception]) -> None:
        assert self._folder
        defined: dict[str, Any] = {"__name__": "reproduce"}
        try:
            exec(compile(text, SCRIPT, "exec"), defined)
            tensors = script.load_tensors(self._folder / TENSORS)
            with backends_settings():
                defined["run"](self._backend.implementation, tensors)
        except Exception as problem:
            if isinstance(problem, expected):
                return
            raise NotSaved(f"its script raised {problem!r} instead") from None
        raise NotSaved("the failure does not happen in a script")

    def _write(self, program: Program) -> str:
        from safetensors.torch import save

        text = self._text(program)
        try:
            self._folder = self._folder or self._new_folder()
            write_whole(self._folder / TENSORS, save(program.tensors))
            write_whole(self._folder / SCRIPT, text.encode())
        except (OSError, InputError) as problem:
            raise NotSaved(f"it could not be written: {problem}") from None
        return text

    def _new_folder(self) -> Path:
        assert self._shelf
        shelf = self._shelf.folder
        shelf.mkdir(parents=True, exist_ok=True)
        if len(list(shelf.glob(f"*/{SCRIPT}"))) >= MOST_CASES:
            raise NotSaved(f"{shelf} holds {MOST_CASES} already, which is the limit")
        case_id = self._rig.case_id
        name = re.sub(r"[^A-Za-z0-9]+", "-", case_id.rpartition("::test_")[2]).strip("-")[:60]
        name += f"-{hashlib.sha256(case_id.encode()).hexdigest()[:6]}"
        folders = (shelf / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir()
        return folder

    def _text(self, program: Program) -> str:
        about = printable(anonymous_text(bounded("\n".join(map(str, self._about)))))
        body = "\n".join([f"device = {self._rig.device.type!r}", *program.lines])
        values = {name: switch_value(name, os.environ.get(name)) for name in self._backend.switches}
        values |= (
            {"TRITON_INTERPRET": "1"}
            if self._rig.device.type == "cpu" and "triton" in sys.modules
            else {}
        )
        switches = {
            k: anonymous_text(v) for k, v in values.items() if v not in (None, HIDDEN) and v
        }
        helpers = Path(script.__file__).read_text("utf-8").partition("\n")[2]
        comments = "".join(f"# {line}\n" for line in about.splitlines())
        return (
            f"{_HEADING}#\n{comments}{helpers}\n\n"
            f"def run(backend, saved):\n{textwrap.indent(body, '    ')}\n\n\n"
            f"if __name__ == '__main__':\n"
            f"    main(run, Path(__file__).parent, {self._location()!r}, {switches!r})\n"
        )

    def _location(self) -> str:
        """A file is named without its folders, which may name a user."""
        module, colon, attribute = self._backend.location.partition(":")
        return f"{Path(module).name}{colon}{attribute}"
