"""`infercts bench`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import run_options as shared
from infercts.cli.each_device import visible_cards
from infercts.cli.timing import time_backends
from infercts.errors import InputError
from infercts.results import speed_table
from infercts.results.verdict import BAD_USAGE, UNFINISHED


def bench(
    pytest_args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- PYTEST ARGS]", help="Passed on; -k and -m narrow the run."),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="The kernels to time. Repeat it to compare the first with the others."),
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
    endings = time_backends(backends, options + (pytest_args or []), out)
    results = [ending.result for ending in endings]
    if not any(stack.device for it in results for stack in it.all_stacks) and (
        all(ending.status != BAD_USAGE for ending in endings) or not visible_cards()[0]
    ):
        print("There is no GPU that torch can use, so nothing is timed.", file=sys.stderr)
        results, endings = [], []
    refused = [ending.result for ending in endings if ending.status == BAD_USAGE]
    if as_json and not (refused and len(refused) == len(results)):
        print(json.dumps(speed_table.as_record(results), indent=1))
    elif len(results) > len(refused):
        print(*speed_table.as_lines(results), sep="\n")
    if refused:
        raise InputError("; ".join(dict.fromkeys(x for it in refused for x in it.problems)))
    if any(case.outcome.is_failure for result in results for case in result.cases):
        raise typer.Exit(1)
    if not results or any(map(speed_table.left_undone, results)):
        raise typer.Exit(UNFINISHED)
