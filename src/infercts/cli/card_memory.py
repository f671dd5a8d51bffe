"""The last, advisory step of `qualify`. The result is whole before it starts, whatever it does."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from infercts.cli.suite_process import SuiteProcess, python_running
from infercts.errors import InputError
from infercts.results.card_memory import LOGS, CardMemory, ServerLaunch, not_tested, summed_up
from infercts.results.files import RESULT, write_result
from infercts.results.journal import INTERRUPTED
from infercts.results.privacy import anonymous
from infercts.results.reading import read_result
from infercts.results.records import Result

if TYPE_CHECKING:
    from infercts.cli.launch import Ending

_START = "from infercts.harness.card_memory.launches import main; main(*sys.argv[2:])"
_MOST_SECONDS, _GRACE_SECONDS = 600, 25


def add_card_memory(endings: Mapping[SuiteProcess, "Ending"], caught: list[int]) -> None:
    """On each one's card, side by side. `caught` comes from `catching_signals`."""
    server = shutil.which("llama-server")
    with ExitStack() as resources:
        started: dict[SuiteProcess, _Launches | CardMemory] = {}
        for process, ending in endings.items():
            result = ending.result
            is_later_shard = result.shard and result.shard.number > 1
            if result.command != "qualify" or is_later_shard:
                continue
            if obstacle := _obstacle(process, result, server):
                started[process] = not_tested(obstacle)
                continue
            try:
                started[process] = _Launches(str(server), process, result, resources)
            except OSError as problem:
                started[process] = not_tested(f"the launches could not start ({problem.strerror})")
        for process, begun in started.items():
            memory, logs = begun.finish(caught) if isinstance(begun, _Launches) else (begun, {})
            if folder := process.job.folder:
                memory = _kept(memory, logs, folder)
            endings[process].result.card_memory = memory


def _obstacle(process: SuiteProcess, result: Result, server: str | None) -> str | None:
    if not server:
        return "llama-server is not on the PATH"
    if INTERRUPTED in result.problems or process.has_bad_input:
        return "the run ended early"
    return "the card is on another host" if result.stack.host else None


class _Launches:
    def __init__(
        self, server: str, process: SuiteProcess, result: Result, resources: ExitStack
    ) -> None:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="infercts-")))
        self._logs, self._out, self._errors = scratch / LOGS, scratch / "out", scratch / "errors"
        card = msgspec.json.encode(result.stack.device).decode()
        with self._out.open("wb") as out, self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                [*python_running(_START, "-B"), server, self._logs, card],
                env=os.environ | {**process.job.variables, "TMPDIR": str(scratch)},
                stdout=out,
                stderr=errors,
                start_new_session=True,  # Ctrl-C reaches it once, through `finish`
            )
        self._deadline = time.monotonic() + _MOST_SECONDS

    def finish(self, caught: list[int]) -> tuple[CardMemory, dict[str, bytes]]:
        while self._process.poll() is None and not caught and time.monotonic() < self._deadline:
            time.sleep(0.05)
        trouble = None
        if self._process.poll() is None:
            trouble = "the launches were interrupted" if caught else "the launches took too long"
            for stop in (self._process.terminate, self._process.kill):
                stop()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GRACE_SECONDS)
        elif status := self._process.returncode:
            last = self._errors.read_text(errors="replace").strip().rpartition("\n")[2]
            trouble = f"the launches crashed ({last[:200] or f'status {status}'})"
        launches = []
        for line in self._out.read_bytes().splitlines():
            with suppress(msgspec.DecodeError):  # a line that a crash has cut off
                launches.append(msgspec.json.decode(line, type=ServerLaunch))
        logs = {path.name: path.read_bytes() for path in sorted(self._logs.glob("*"))}
        return summed_up(launches, trouble, list(logs)), logs


def _kept(memory: CardMemory, logs: dict[str, bytes], folder: Path) -> CardMemory:
    """Adds it to the result in `folder`, or leaves that as it was if there is no room."""
    before = read_result(folder / RESULT)
    shutil.rmtree(folder / LOGS, ignore_errors=True)  # those of a run that was resumed
    try:
        write_result(replace(before, card_memory=anonymous(memory)), folder, logs)
    except InputError as problem:
        shutil.rmtree(folder / LOGS, ignore_errors=True)
        with suppress(InputError):
            write_result(before, folder)
        return replace(memory, summary=f"{memory.summary} It is not in the result: {problem}")
    return memory
