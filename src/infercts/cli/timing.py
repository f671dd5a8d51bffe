"""Runs each backend's workloads on one card.

Each backend has processes of its own, since two libraries may not load side by side. All start,
build and check at once. When the last is ready, their timed cases take turns with the card.
"""

import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from infercts.cli.launch import Ending, conclude, opening
from infercts.cli.resuming import job_in
from infercts.cli.suite_process import Job, SuiteProcess, catching_signals, run_all
from infercts.errors import OptionError
from infercts.results.folder import Folder
from infercts.results.journal import Event, Finished, Planned, Problem
from infercts.results.records import Outcome
from infercts.results.speed_groups import is_timed
from infercts.results.text import printable


class Gate:
    """A file that appears once no run has any case left but timed ones."""

    def __init__(self, path: Path, processes: list[SuiteProcess]) -> None:
        self._path = path
        self._untimed: dict[SuiteProcess, set[str] | None] = dict.fromkeys(processes)

    def hear(self, process: SuiteProcess, event: Event) -> None:
        match event:
            case Planned(cases):
                selected = (case for case in cases if case.outcome is Outcome.NOT_RUN)
                self._untimed[process] = {case.id for case in selected if not is_timed(case)}
            case Finished(case) if waiting := self._untimed[process]:
                waiting.discard(case.id)
            case Problem(text, is_bad_input=True) if len(self._untimed) > 1:
                _say(f"{process.job.opening.stack.backend} cannot run: {text}")
        self._open_if_ready()

    def leave(self, process: SuiteProcess) -> None:
        self._untimed[process] = set()
        self._open_if_ready()

    def _open_if_ready(self) -> None:
        if all(left == set() for left in self._untimed.values()) and not self._path.exists():
            self._path.touch()


def time_backends(backends: list[str], options: list[str], out: Path | None) -> list[Ending]:
    _say(f"Timing {', '.join(backends)}")
    with catching_signals() as caught, ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="infercts-")))
        # With one id, the runs share their turns on the card and their bookings of its memory.
        shared = ["-p", "xdist", "-n", "auto", f"--testrunuid={uuid.uuid4().hex}"]
        shared += [f"--runs={len(backends)}", f"--ceilings={scratch}"]
        shared += [f"--alone-after={scratch / 'ready'}", *options, "--command=bench"]
        paths = [out / str(n + 1) if out and backends[1:] else out for n in range(len(backends))]
        folders = [resources.enter_context(Folder(path)) if path else None for path in paths]
        try:
            processes = [
                SuiteProcess(job_in(folder, _job(backend, shared)))
                for folder, backend in zip(folders, backends, strict=True)
            ]
            gate = Gate(scratch / "ready", processes)
            run_all(processes, caught, gate.hear, gate.leave)
            endings = list(map(conclude, processes))
        except OptionError:
            for folder in filter(None, folders):
                folder.put_back()
            raise
    for ending, used in zip(endings, folders, strict=True):
        if used and used.shelf:
            ending.notes.append(f"The earlier result is in {used.shelf}")
        for note in ending.notes:
            _say(note)
    return endings


def _job(backend: str, arguments: list[str]) -> Job:
    return Job(opening("bench", backend), [f"--backend={backend}", *arguments], objection=_if_empty)


def _if_empty(event: Event) -> str | None:
    is_empty = isinstance(event, Planned) and not any(map(is_timed, event.cases))
    return "no workload is selected" if is_empty else None


def _say(text: str) -> None:
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
