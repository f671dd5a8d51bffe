"""`infercts soak`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import run_options as shared
from infercts.cli.each_device import run_on_each, worst_status
from infercts.cli.launch import opening, show
from infercts.cli.suite_process import Job
from infercts.errors import OptionError
from infercts.provenance import KIT
from infercts.results import summary
from infercts.results.soak import as_lines
from infercts.results.verdict import BAD_USAGE

_MOST_MINUTES = 24 * 60


def soak(
    pytest_args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- PYTEST ARGS]", help="Passed on; -k narrows the run."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to go on, at most a day.")] = 10,
    backend: shared.Backend = None,
    seed: shared.Seed = None,
    out: Annotated[Path, typer.Option(help="The results' folder.")] = Path("infercts-soak"),
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run on the CPU if there is no GPU.")
    ] = False,
) -> None:
    """Launch every operation again and again on each card, under load, and check every result.

    Exits 1 after a wrong result, an error or a leak; 10 if it did not run to its end; 2 on bad
    input.
    """
    if not (math.isfinite(minutes) and 0 < minutes <= _MOST_MINUTES):
        raise OptionError(f"--minutes must be above 0 and at most {_MOST_MINUTES}, not {minutes:g}")
    arguments = [str(KIT / "suite" / "soak"), "-p", "xdist", "-n", "1", *(pytest_args or [])]
    arguments += shared.for_pytest(backend=backend, seed=seed, time_budget=60 * minutes)
    arguments += ["--command=soak", *["--require-device"] * (not rehearse)]
    job = Job(opening("soak", backend or DEFAULT_BACKEND, seed or 0), arguments)
    endings = run_on_each(job, out, resume=False, doing="Soaking")
    results = {card: ending.result for card, ending in endings.items()}
    worst = min(endings.values(), key=lambda ending: ending.result.rank)
    if (status := worst_status(endings)) == BAD_USAGE:
        raise typer.Exit(show(next(it for it in endings.values() if it.status == BAD_USAGE)))
    notes = [note for ending in endings.values() for note in ending.notes]
    lines = [*summary.failures(worst.result), *as_lines(results), *notes]
    print(*lines, "Not passed." if status else "Passed. No verdict is claimed.", sep="\n")
    raise typer.Exit(status)
