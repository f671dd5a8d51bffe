"""What the commands that run cases share: from their options to a result that has been read."""

import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from infercts.cli.card_memory import add_card_memory
from infercts.cli.progress import Progress
from infercts.cli.suite_process import Job, SuiteProcess, catching_signals, run_all
from infercts.errors import InputError, OptionError
from infercts.provenance import KIT, suite_identity
from infercts.results import summary
from infercts.results.files import REPORT, RESULT
from infercts.results.folder import Folder
from infercts.results.harness_error import write_harness_error
from infercts.results.must_pass import read_pin
from infercts.results.reading import read_result
from infercts.results.records import NOT_TESTED, Result, Selection, Stack, Verdict
from infercts.results.text import bounded, printable
from infercts.results.verdict import BAD_USAGE, exit_status
from infercts.targets import all_targets


@dataclass
class Ending:
    result: Result  # as the terminal may show it, with paths as they are
    status: int
    notes: list[str]


def opening(
    command: str, backend: str, seed: int = 0, target: str | None = None, **more: Any
) -> Result:
    """All that the result says if the run dies at once."""
    claims = []
    if command == "qualify" and target and not more.get("shard"):
        with suppress(InputError):  # the run will meet it too, and name it
            claims = [read_pin(KIT).claim(target, all_targets(), [])]
    return Result(
        verdict=Verdict.INCOMPLETE,
        claims=claims,
        suite=suite_identity(KIT),
        started=now(),
        seconds=0,
        command=command,
        selection=Selection(targets=[target] if target else []),
        stack=Stack(
            device=None,
            torch=_installed("torch") or "not installed",
            triton=_installed("triton"),
            python=platform.python_version(),
            backend=bounded(backend),
            seed=seed,
        ),
        scopes={},
        conditions_off=[],
        whole_suite=False,
        problems=[],
        not_tested=[*NOT_TESTED],
        cases=[],
        **more,
    )


def now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


def _installed(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def launch(
    out: Path | None, job_for: Callable[[Folder | None], Job], *, quiet: bool = False
) -> Ending:
    """One run, into `out` if there is one. `job_for` may move an earlier result out of the way."""
    with catching_signals() as caught, Folder(out) if out else nullcontext() as folder:
        try:
            process = SuiteProcess(job_for(folder))
            if quiet:
                run_all([process], caught)
            else:
                with Progress({process: ""}) as progress:
                    run_all([process], caught, progress.show)
            ending = conclude(process)
            add_card_memory({process: ending}, caught)
        except OptionError:
            if folder:
                folder.put_back()
            raise
        if folder and folder.shelf:
            ending.notes.append(f"The earlier result is in {folder.shelf}")
        return ending


def conclude(process: SuiteProcess) -> Ending:
    if process.refusal is not None:
        raise OptionError(process.refusal)
    result, folder, notes = process.journal.result(process.seconds), process.job.folder, []
    if process.harness_error:
        notes.append(write_harness_error(process.harness_error, result, folder))
    status = exit_status(result)
    if folder:
        process.finish()
        status = exit_status(read_result(folder / RESULT)) or status
        notes.insert(0, f"Wrote {folder / RESULT} and {folder / REPORT}")
    return Ending(result, BAD_USAGE if process.has_bad_input else status, notes)


def show(ending: Ending) -> int:
    """Returns the exit status."""
    result = ending.result
    if ending.status == BAD_USAGE:
        print(printable(f"ERROR: {'; '.join(result.problems)}"), file=sys.stderr)
        lines = [f"Verdict: {result.headline}"] * (result.command == "qualify")
    else:
        lines = summary.failures(result) + summary.closing(result)
    with suppress(OSError):  # as under `| head`, which must not change the status
        print(*lines[:-1], *ending.notes, *lines[-1:], sep="\n", flush=True)
    return ending.status


def listing(opening: Result, arguments: Sequence[str]) -> int:
    """For --help, --collect-only and their like, which run no case and write nothing."""
    process = SuiteProcess(Job(opening, [*arguments, "-n", "0"], shows_output=True))
    with catching_signals() as caught:
        run_all([process], caught)
    if process.refusal is not None or process.has_bad_input:
        return BAD_USAGE
    if process.harness_error or process.journal.problems:
        return show(conclude(process))
    return 0
