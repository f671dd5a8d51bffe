"""`infercts qualify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli import model_options
from infercts.cli.each_device import qualify_each
from infercts.cli.kit import BAD_USAGE, run_suite
from infercts.errors import InputError
from infercts.results.files import prepare_folder, put_back, written_in
from infercts.targets import target_named
from infercts.targets.detect import bindings


def qualify(
    pytest_args: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- PYTEST ARGS]", help="Passed on; -m and -k narrow the run."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="The target to qualify, whose card must be here. Default: this machine's, or "
            "with no GPU a rehearsal of sm120 and cdna4."
        ),
    ] = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Run --target's cases even without its card.")
    ] = False,
    backend: Annotated[
        str, typer.Option(help="The kernels under test: a name, or module[:attribute].")
    ] = DEFAULT_BACKEND,
    seed: Annotated[int, typer.Option(help="Seeds every case's inputs.")] = 0,
    out: Annotated[Path, typer.Option(help="The result's folder.")] = Path("infercts-results"),
    waivers: Annotated[Path | None, typer.Option(help="A YAML file of known failures.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier result, whose times the kernels must keep.")
    ] = None,
    each_device: Annotated[
        bool,
        typer.Option(
            "--each-device", help="Qualify each card by itself, and show the odd one out."
        ),
    ] = False,
    model: model_options.Models = None,
    tp: model_options.Tp = None,
    kv_dtype: model_options.KvDtype = None,
    max_len: model_options.MaxLen = None,
) -> None:
    """Run a target's must-pass cases, and give a verdict.

    Exits 0 if conformant, partial or a rehearsal; 1 if nonconformant; 10 if incomplete.
    """
    passed_on = pytest_args or []
    has_own_workers = any(argument.partition("=")[0] == "--tx" for argument in passed_on)
    if each_device and has_own_workers:
        raise InputError("--each-device qualifies this machine's cards, so it takes no --tx")
    name = "" if target is None else target_named(target).name
    options = [f"--backend={backend}", f"--seed={seed}"] + [f"--waivers={waivers}"] * bool(waivers)
    options += [f"--baseline={baseline}"] * bool(baseline)
    options += model_options.for_pytest(model, tp, kv_dtype, max_len)
    shelf = prepare_folder(out)
    if each_device and (cards := bindings()):
        options += [f"--target={name}"] * bool(name) + ["--rehearse"] * rehearse
        status = qualify_each(cards, options, passed_on, out)
    else:
        options += [f"--qualify={name}", f"--result-dir={out.absolute()}", "-p", "xdist", "-q"]
        options += ["--require-device"] * (bool(name or each_device) and not rehearse)
        # Workers even on one core, so that a segfault fails one case and not the run.
        status = run_suite([*options, *([] if has_own_workers else ["-n", "auto"]), *passed_on])
    if shelf and written_in(out):
        print(f"The earlier result is in {shelf}")
    elif shelf and status in (0, BAD_USAGE):  # only help, or an error, was shown
        put_back(shelf)
    raise typer.Exit(status)
