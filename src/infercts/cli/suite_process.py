"""Runs pytest in a process of its own, and makes the result from the events that it sends.

This process never loads a backend or a GPU library, so nothing that they do can change its exit
status, or keep it from writing the result.
"""

import fcntl
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from infercts.provenance import KIT
from infercts.results.folder import Keeper
from infercts.results.journal import (
    INTERRUPTED,
    Began,
    Broke,
    Closed,
    Event,
    Finished,
    Journal,
    Loading,
    Opened,
    Problem,
    decode_event,
)
from infercts.results.records import Case, Result
from infercts.results.text import bounded

_START = "from infercts.harness.session.main import main; main(int(sys.argv[2]), sys.argv[3:])"
_USAGE_ERROR, _ORDERLY = 4, (0, 1, 5)  # pytest's statuses: passed, failed and nothing selected
_GRACE_SECONDS = 5  # to end once it is done or told to, since a runtime may hang at shutdown
_MOST_STDERR = 4000
_PIPE_BYTES = 2**20  # so that the workers go on while this process rewrites the result
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@dataclass
class Job:
    opening: Result  # what is known beforehand
    arguments: Sequence[str]  # for pytest
    folder: Path | None = None
    shows_output: bool = False  # pytest's own
    variables: Mapping[str, str] = field(default_factory=dict)
    cores: Sequence[int] = ()
    # Why the run must not go on after this event. It is then treated as if mistyped.
    objection: Callable[[Event], str | None] = lambda _: None


class SuiteProcess:
    def __init__(self, job: Job) -> None:
        self.job, self.journal = job, Journal(job.opening)
        self.refusal: str | None = None  # of a mistyped option
        self.has_bad_input = False
        self.harness_error: str | None = None
        self._started = time.monotonic()
        self._keeper = Keeper(job.folder, job.opening) if job.folder else None
        self._unread = b""
        self._running: Case | None = None
        self._stage = "as it started"
        self._status: int | None = None  # pytest's
        self._deadline: float | None = None
        self._has_finished_a_case = False

    def start(self, resources: ExitStack) -> None:
        job = self.job
        self.pipe, write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        with suppress(AttributeError, OSError):  # only Linux has it, and up to a limit
            fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        resources.callback(os.close, self.pipe)
        self._stderr = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="infercts-"))
        # numpy's BLAS would start a thread for each core in each worker, and they spin at first.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **job.variables}
        if not (KIT / "src").is_dir():  # an installed package stays as it is
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        environment |= {"HYPOTHESIS_STORAGE_DIRECTORY": scratch, "PYTHONOPTIMIZE": ""}
        arguments = list(job.arguments)
        if finished := list(self.journal.finished_before):
            Path(scratch, "finished.json").write_text(json.dumps(finished))
            arguments.append(f"--finished={scratch}/finished.json")
        self._process = subprocess.Popen(
            [*python_running(_START), str(write_end), *arguments],
            env=environment,
            pass_fds=[write_end],
            stdout=None if job.shows_output else subprocess.DEVNULL,
            stderr=None if job.shows_output else self._stderr,
        )
        resources.callback(self._process.wait)
        resources.callback(self._process.kill)
        os.close(write_end)
        if job.cores:
            os.sched_setaffinity(self._process.pid, job.cores)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def stop(self) -> None:
        self._process.terminate()
        self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS

    def interrupt(self) -> None:
        if self._status is None:
            self.take([Problem(INTERRUPTED)])
        self._running = None
        self.stop()

    def poll(self) -> tuple[list[Event], bool]:
        """The events since the last call, and whether the process has ended."""
        if self._deadline and time.monotonic() > self._deadline:
            self._process.kill()
        has_ended = self._process.poll() is not None
        with suppress(BlockingIOError):
            while chunk := os.read(self.pipe, 2**20):
                self._unread += chunk
        *lines, self._unread = self._unread.split(b"\n")
        events = self.take([_decoded(line) for line in lines])
        if has_ended:
            events += self.take(self._account_of_its_end())
        elif self._keeper:
            self._keeper.catch_up(self.seconds)
        return events, has_ended

    def take(self, events: list[Event]) -> list[Event]:
        taken = []
        for event in events:
            if self.refusal is None and (objection := self.job.objection(event)):
                self.refusal = objection
                self.stop()
            if self.refusal is None:
                self._note(event)
                self.journal.add(event)
                taken.append(event)
        if self._keeper and taken:
            self._keeper.keep(taken)
        return taken

    def _note(self, event: Event) -> None:
        match event:
            case Loading():
                self._stage = "as it loaded the backend"
            case Opened():
                self._stage = "before the last case"
            case Began(case) if not self._deadline:
                self._running = case
            case Finished():
                self._running, self._has_finished_a_case = None, True
            case Problem(_, is_bad_input):
                self.has_bad_input |= is_bad_input
            case Broke(traceback):
                self.harness_error = traceback
            case Closed(status):
                self._status, self._deadline = status, time.monotonic() + _GRACE_SECONDS

    def _account_of_its_end(self) -> list[Event]:
        if self._status == _USAGE_ERROR and not self.has_bad_input:
            said = self._last_words().removeprefix("ERROR: ")
            if self._has_finished_a_case:
                return [Problem(f"pytest ended with a usage error: {said}")]
            self.refusal = self.refusal or said
        if self._status not in (None, *_ORDERLY) and not (self.journal.problems or self.refusal):
            return [Problem(f"pytest ended with status {self._status} {self._stage}")]
        if self.harness_error or self._status is not None or self._deadline:
            return []
        code = self._process.returncode
        how = (
            f"exited with status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
        )
        if case := self._running:
            text = [case.id, f"It crashed or hung: its process {how}.", self._last_words()]
            reason = "\n".join([*filter(None, text), f"Rerun: {case.rerun}"])
            ended = f"the run ended in {case.id}; with workers (-n 1) the rest would run"
            return [Finished(replace(case, reason=reason)), Problem(ended)]
        ended = f"pytest's process {how} {self._stage}"
        if "backend" in self._stage or code == -signal.SIGKILL:
            return [Problem("\n".join([ended, self._last_words()]).strip())]
        return [Broke(f"{self._last_words()}\n{ended}")]

    def _last_words(self) -> str:
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _MOST_STDERR))
        return bounded(self._stderr.read().decode(errors="replace").strip())

    def finish(self) -> list[Path]:
        """Writes the result's files, if it has a folder."""
        return self._keeper.finish(self.seconds) if self._keeper else []


def python_running(code: str, *options: str) -> list[str]:
    """A command with this process's import path. `code` finds `json` and `sys` imported.

    Arguments that are added to it begin at `sys.argv[2]`.
    """
    # The current folder goes last, so that it shadows nothing.
    path = sorted(sys.path, key=lambda folder: folder in ("", str(Path.cwd())))
    prelude = "import json, sys; sys.path[:] = json.loads(sys.argv[1])"
    return [sys.executable, *options, "-c", f"{prelude}; {code}", json.dumps(path)]


def _decoded(line: bytes) -> Event:
    try:
        event: Event = decode_event(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        return Problem(f"a record was damaged on its way from pytest: {problem}")
    return event


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Ctrl-C and a cancelled job end the run in order, and never its result."""
    caught: list[int] = []
    usual = {n: signal.getsignal(n) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    for number in usual:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def run_all(
    processes: Sequence[SuiteProcess],
    caught: list[int],
    show: Callable[[SuiteProcess, Event], None] = lambda *_: None,
    ended: Callable[[SuiteProcess], None] = lambda _: None,
) -> None:
    """Side by side, until all have ended. `caught` comes from `catching_signals`."""
    with ExitStack() as resources:
        selector = resources.enter_context(selectors.DefaultSelector())
        for process in processes:
            process.start(resources)
            selector.register(process.pipe, selectors.EVENT_READ)
        running = list(processes)
        while running:
            if selector.select(0.1):
                time.sleep(0.005)  # a pipe is readable for ever once its writer has gone
            if caught:
                caught.clear()
                for process in running:
                    process.interrupt()
            for process in list(running):
                events, has_ended = process.poll()
                for event in events:
                    show(process, event)
                if has_ended:
                    selector.unregister(process.pipe)
                    running.remove(process)
                    ended(process)
