"""`infercts check`."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import run_options as shared
from infercts.cli.launch import launch, listing, opening, show
from infercts.cli.pytest_args import PassedOn, PytestArgs
from infercts.cli.resuming import failures_of, job_in
from infercts.cli.suite_process import Job
from infercts.errors import InputError
from infercts.results.privacy import HIDDEN
from infercts.results.reading import read_results
from infercts.results.records import Stack
from infercts.results.text import one_line
from infercts.targets import PORTABLE, all_targets

# The options of a result that decide what its cases are.
_REPEATED = (
    "--model=",
    "--tp=",
    "--kv-dtype=",
    "--max-len=",
    "--page-size=",
    "--regressions=",
    "--allocator-logs=",
    "--baseline=",
    "--without=",
    "--cases=",
)


def check(
    pytest_args: PassedOn = None,
    target: Annotated[
        str | None, typer.Option(help="The target whose cases run. Its card must be here.")
    ] = None,
    rehearse: shared.Rehearse = False,
    backend: shared.Backend = None,
    seed: shared.Seed = None,
    failed_in: Annotated[
        Path | None,
        typer.Option(
            metavar="RESULT",
            help="Run the cases that failed in this result. Its backend, seed, target and "
            "switches are the defaults.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keep a result in this folder.")] = None,
    waivers: shared.Waivers = None,
    baseline: shared.Baseline = None,
    cases: shared.Cases = None,
    reproducers: shared.Reproducers = None,
    model: shared.Models = None,
    tp: shared.Tp = None,
    kv_dtype: shared.KvDtype = None,
    max_len: shared.MaxLen = None,
    page_size: shared.PageSize = None,
) -> None:
    """Run some cases, by default the smoke tier, and claim no verdict.

    Exits 0 if nothing failed and the backend ran; 1 if a case failed; 10 if what was asked for
    did not run; 2 on bad input.
    """
    passed_on, arguments, switches = PytestArgs.read(pytest_args), [], {}
    needs_card = bool(target) and not rehearse
    if source := failed_in or (passed_on.last_failed and (out or shared.DEFAULT_OUT)):
        results = list(read_results(source).values())
        if not (arguments := [option for result in results for option in failures_of(result)]):
            raise InputError(f"{source}: no case failed there, so there is nothing to run again")
        stack, targets = results[0].stack, results[0].selection.targets
        backend, seed = backend or stack.backend, stack.seed if seed is None else seed
        if not target and targets and targets[0] != PORTABLE:
            target, needs_card = targets[0], _ran_on(stack, targets[0]) and not rehearse
        recorded = {name: it for name, it in stack.switches.items() if it not in (None, HIDDEN)}
        switches = {name: str(it) for name, it in recorded.items() if name not in os.environ}
        for name, value in switches.items():
            print(one_line(f"As in that result, {name}={value}"))
        words = results[0].options
        pairs = [f"{word}={value}" for word, value in pairwise(words) if f"{word}=" in _REPEATED]
        arguments += [word for word in words + pairs if word.startswith(_REPEATED)]
    shared.check_target(target)
    arguments += shared.for_pytest(backend=backend, seed=seed, waivers=waivers, baseline=baseline)
    arguments += shared.for_pytest(
        model=model, tp=tp, kv_dtype=kv_dtype, max_len=max_len, page_size=page_size
    )
    arguments += shared.for_pytest(cases=cases, reproducers=reproducers)
    arguments += passed_on.with_workers() + shared.for_pytest(command="check", target=target)
    arguments += ["--require-device"] * needs_card
    first = opening("check", backend or DEFAULT_BACKEND, seed or 0, target)
    if passed_on.is_listing:
        raise typer.Exit(listing(first, arguments))
    job = Job(first, arguments, shows_output=passed_on.shows_output, variables=switches)
    raise typer.Exit(show(launch(out, lambda folder: job_in(folder, job))))


def _ran_on(stack: Stack, target: str) -> bool:
    known = all_targets().get(target)
    return bool(stack.device and known and stack.device.arch == known.arch)
