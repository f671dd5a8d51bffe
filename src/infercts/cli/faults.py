"""`infercts faults`."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from infercts.cli.each_device import visible_cards
from infercts.errors import InputError
from infercts.provenance import KIT, suite_identity


def faults(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Try only those with this in their name. May repeat."),
    ] = None,
    named: Annotated[
        int | None, typer.Option(min=0, help="Sample so many named faults. Default: all.")
    ] = None,
    mutants: Annotated[int, typer.Option(min=0, help="Sample so many mutants.")] = 120,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Run only the smoke tier, which must catch 90%.")
    ] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Try only the faults that need a GPU, on a Hopper card.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Seeds the samples, and every case's inputs.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Faults tried at once. Default: one a core.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save every trial in this new JSON file.")
    ] = None,
) -> None:
    """Seed faults into the project's own code, and show which the suite catches.

    Exits 1 if one survives that is not explained; 10 if the measurement is unfinished.
    """
    if out and (out.exists() or not out.absolute().parent.is_dir()):
        raise InputError(f"--out must name a new file in an existing folder, not {out}")
    if gpu and smoke:
        raise InputError("--gpu tries cases outside the smoke tier, so it takes no --smoke")
    if gpu and not visible_cards()[0]:
        raise InputError("--gpu needs a GPU, and torch sees none")
    # Imported late, so that the command line starts quickly.
    from infercts.harness.cases.machine import has_triton
    from infercts.harness.cases.resources import cores

    if not has_triton():
        raise InputError("the faults are seeded into Triton kernels, and Triton is not installed")
    about = {
        "suite": msgspec.to_builtins(suite_identity(KIT)),
        "torch": metadata.version("torch"),
        "triton": __import__("triton").__version__,
    }
    options: dict[str, object] = {"only": only, "named": named, "count": mutants, "seed": seed}
    options |= {"about": about, "workers": workers or cores(), "out": out and str(out.absolute())}
    options |= {"smoke": smoke, "gpu": gpu}
    path = os.pathsep.join(filter(None, [str(KIT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    # From the kit's folder, since another `suite` in the current one would come first.
    command = [sys.executable, "-m", "suite.faults", json.dumps(options)]
    raise typer.Exit(subprocess.call(command, cwd=KIT, env=environment))
