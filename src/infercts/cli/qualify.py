"""`infercts qualify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import run_options as shared
from infercts.cli.each_device import qualify_each
from infercts.cli.launch import launch, listing, opening, show
from infercts.cli.pytest_args import PassedOn, PytestArgs
from infercts.cli.resuming import failures_of, job_in
from infercts.cli.suite_process import Job
from infercts.errors import OptionError
from infercts.results import requirements
from infercts.results.reading import find_results, read_result
from infercts.results.shards import parse_shard


def qualify(
    pytest_args: PassedOn = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="The target to qualify, whose card must be here. Default: this machine's, or "
            "with no GPU a rehearsal of sm120 and cdna4."
        ),
    ] = None,
    rehearse: shared.Rehearse = False,
    backend: shared.Backend = None,
    seed: shared.Seed = None,
    out: Annotated[Path, typer.Option(help="The result's folder.")] = shared.DEFAULT_OUT,
    require: shared.Require = None,
    waivers: shared.Waivers = None,
    baseline: shared.Baseline = None,
    each_device: Annotated[
        bool,
        typer.Option(
            "--each-device", help="Qualify each card by itself, and show the odd one out."
        ),
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Run one of N parts, for `infercts merge` to join."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run only what the result in --out has not finished.")
    ] = False,
    cases: shared.Cases = None,
    reproducers: shared.Reproducers = None,
    model: shared.Models = None,
    tp: shared.Tp = None,
    kv_dtype: shared.KvDtype = None,
    max_len: shared.MaxLen = None,
    page_size: shared.PageSize = None,
) -> None:
    """Run a target's must-pass cases, and give a verdict.

    Exits 0 if conformant, partial, waived or a rehearsal; 1 if nonconformant; 10 if incomplete;
    2 on bad input.
    """
    passed_on, required = PytestArgs.read(pytest_args), requirements.checked(require)
    if each_device and passed_on.has_own_workers:
        raise OptionError("--each-device qualifies this machine's cards, so it takes no --tx")
    shared.check_target(target)
    first = opening(
        "qualify",
        backend or DEFAULT_BACKEND,
        seed or 0,
        target,
        required=required,
        shard=None if shard is None else parse_shard(shard),
    )
    arguments = shared.for_pytest(backend=backend, seed=seed, waivers=waivers, baseline=baseline)
    arguments += shared.for_pytest(
        model=model, tp=tp, kv_dtype=kv_dtype, max_len=max_len, page_size=page_size
    )
    arguments += shared.for_pytest(cases=cases, reproducers=reproducers)
    arguments += passed_on.with_workers()
    if passed_on.last_failed and out.exists():
        results = map(read_result, find_results(out))
        arguments += [option for result in results for option in failures_of(result)]
    arguments += shared.for_pytest(command="qualify", target=target, shard=shard)
    arguments += ["--require-device"] * (bool(target or each_device) and not rehearse)
    asks_for_more = target or backend or model or cases or required or shard or passed_on.adds_cases
    arguments += ["--quick-without-gpu"] * (not asks_for_more and not passed_on.has_own_workers)
    if passed_on.is_listing:
        raise typer.Exit(listing(first, arguments))
    job = Job(first, arguments, shows_output=passed_on.shows_output)
    if each_device:
        raise typer.Exit(qualify_each(job, out, resume))
    raise typer.Exit(show(launch(out, lambda folder: job_in(folder, job, resume))))
