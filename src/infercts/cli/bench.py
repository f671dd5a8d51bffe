"""`infercts bench`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import run_options as shared
from infercts.cli.each_device import visible_cards
from infercts.cli.launch import launch, opening
from infercts.cli.resuming import job_in
from infercts.cli.suite_process import Job
from infercts.errors import InputError
from infercts.results import speed_table
from infercts.results.journal import Event, Planned
from infercts.results.records import Result
from infercts.results.verdict import BAD_USAGE, UNFINISHED


def bench(
    pytest_args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- PYTEST ARGS]", help="Passed on; -k narrows the run."),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="The kernels to time. Repeat it to see several side by side."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Keep the result here, to serve as a --baseline.")
    ] = None,
    model: shared.Models = None,
    tp: shared.Tp = None,
    kv_dtype: shared.KvDtype = None,
    max_len: shared.MaxLen = None,
    page_size: shared.PageSize = None,
) -> None:
    """Time kernels at serving shapes, beside the floor that this card sets.

    Exits 1 if one gives a wrong result, and 10 if a workload could not run here.
    """
    backends = list(dict.fromkeys(backend or [DEFAULT_BACKEND]))
    options = shared.for_pytest(
        model=model, tp=tp, kv_dtype=kv_dtype, max_len=max_len, page_size=page_size
    )
    results = []
    if visible_cards()[0]:
        for number, name in enumerate(backends, 1):
            folder = out / str(number) if out and backends[1:] else out
            results.append(_run(name, options + (pytest_args or []), folder))
    else:
        print("There is no GPU that torch can use, so nothing is timed.", file=sys.stderr)
    if as_json:
        print(json.dumps(speed_table.as_record(results), indent=1))
    elif results:
        print(*speed_table.as_lines(results), sep="\n")
    if any(case.outcome.is_failure for result in results for case in result.cases):
        raise typer.Exit(1)
    if not results or any(map(speed_table.left_undone, results)):
        raise typer.Exit(UNFINISHED)


def _run(backend: str, options: list[str], folder: Path | None) -> Result:
    """In a process of its own, since two libraries may not load side by side."""
    print(f"Timing {backend}", file=sys.stderr, flush=True)
    own = [f"--backend={backend}", "-m", "perf", "-p", "xdist", "-n", "1"]
    job = Job(opening("bench", backend), [*own, *options, "--command=bench"], objection=_if_empty)
    ending = launch(folder, lambda folder: job_in(folder, job), quiet=True)
    print(*ending.notes, sep="\n", file=sys.stderr)
    if ending.status == BAD_USAGE:
        raise InputError("; ".join(ending.result.problems))
    return ending.result


def _if_empty(event: Event) -> str | None:
    return "no workload is selected" if isinstance(event, Planned) and not event.cases else None
