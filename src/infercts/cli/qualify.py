"""`infercts qualify`."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli.kit import run_suite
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
    out: Annotated[Path, typer.Option(help="The folder for result.json and junit.xml.")] = Path(
        "infercts-results"
    ),
) -> None:
    """Run a target's must-pass cases, and give a verdict.

    Exits 0 if conformant, partial or a rehearsal; 1 if nonconformant; 10 if incomplete.
    """
    options = [f"--qualify={'' if target is None else target_named(target).name}"]
    if target and not rehearse:
        options.append("--require-device")
    options += [f"--backend={backend}", f"--seed={seed}", f"--result-dir={out.absolute()}"]
    # Workers even on one core, so that a segfault fails one case and not the run.
    raise typer.Exit(run_suite([*options, "-n", "auto", "-q", *(pytest_args or [])]))
