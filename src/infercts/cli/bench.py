"""`infercts bench`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import model_options
from infercts.cli.kit import BAD_USAGE, UNFINISHED
from infercts.errors import InputError
from infercts.results import speed_table
from infercts.results.files import RESULT, prepare_folder, put_back
from infercts.results.reading import read_result
from infercts.results.records import Result

_RUN_SUITE = "import sys; from infercts.cli.kit import run_suite; sys.exit(run_suite(sys.argv[1:]))"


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
    model: model_options.Models = None,
    tp: model_options.Tp = None,
    kv_dtype: model_options.KvDtype = None,
    max_len: model_options.MaxLen = None,
) -> None:
    """Time kernels at serving shapes, beside the floor that this card sets.

    Exits 1 if one gives a wrong result, and 10 if a workload could not run here.
    """
    from infercts.harness.cases.machine import this_machine  # which imports torch

    backends = list(dict.fromkeys(backend or [DEFAULT_BACKEND]))
    options = model_options.for_pytest(model, tp, kv_dtype, max_len) + (pytest_args or [])
    results = []
    if this_machine().card:
        with tempfile.TemporaryDirectory(prefix="infercts-") as scratch:
            for number, name in enumerate(backends, 1):
                folder = out or Path(scratch)
                results.append(
                    _run(name, options, folder / str(number) if backends[1:] else folder)
                )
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


def _run(backend: str, options: list[str], folder: Path) -> Result:
    """In a process of its own, since two libraries may not load side by side."""
    print(f"Timing {backend}", file=sys.stderr, flush=True)
    shelf = prepare_folder(folder)
    own = [f"--backend={backend}", f"--result-dir={folder.absolute()}", "--only-measure"]
    own += ["-m", "perf and not selftest", "-p", "xdist", "-n", "1", "-q"]
    command = [sys.executable, "-c", _RUN_SUITE]
    done = subprocess.run([*command, *own, *options], capture_output=True, text=True)
    is_written = (folder / RESULT).exists()
    if shelf and is_written:
        print(f"The earlier result is in {shelf}", file=sys.stderr)
    elif shelf:  # it may be the user's baseline
        put_back(shelf)
    if done.returncode == BAD_USAGE or not is_written:
        raise InputError((done.stderr or done.stdout).strip().removeprefix("ERROR: "))
    result = read_result(folder / RESULT)
    if not result.cases and not result.problems:
        raise InputError("no workload is selected")
    return result
