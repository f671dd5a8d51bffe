"""`infercts qualify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli.kit import BAD_USAGE, run_suite
from infercts.results.files import RESULT, prepare_folder, put_back
from infercts.targets import target_named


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
) -> None:
    """Run a target's must-pass cases, and give a verdict.

    Exits 0 if conformant, partial or a rehearsal; 1 if nonconformant; 10 if incomplete.
    """
    options = [f"--qualify={'' if target is None else target_named(target).name}"]
    if target and not rehearse:
        options.append("--require-device")
    options += [f"--backend={backend}", f"--seed={seed}", f"--result-dir={out.absolute()}"]
    options += [f"--waivers={waivers}"] if waivers else []
    # Workers even on one core, so that a segfault fails one case and not the run.
    options += ["-p", "xdist", "-n", "auto", "-q"]
    shelf = prepare_folder(out)
    status = run_suite([*options, *(pytest_args or [])])
    if shelf and (out / RESULT).exists():
        print(f"The earlier result is in {shelf}")
    elif shelf and status in (0, BAD_USAGE):  # only help, or an error, was shown
        put_back(shelf)
    raise typer.Exit(status)
