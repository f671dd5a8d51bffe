"""Gathers the commands."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from infercts.cli import MEMORY_COMMANDS
from infercts.cli.bench import bench
from infercts.cli.check import check
from infercts.cli.compare import compare_
from infercts.cli.compile import compile_
from infercts.cli.faults import faults
from infercts.cli.history import history
from infercts.cli.merge import merge
from infercts.cli.qualify import qualify
from infercts.cli.report import report
from infercts.cli.shapes import shapes
from infercts.cli.soak import soak
from infercts.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(qualify)
app.command()(check)
app.command()(shapes)
app.command()(merge)
app.command("compile")(compile_)
app.command()(bench)
app.command()(soak)
app.command("compare")(compare_)
app.command()(verify)
app.command()(report)
app.command()(history)
app.command()(faults)
for _name, _summary in MEMORY_COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)  # for --help alone, since `start` runs them


def _show_version(asked: bool) -> None:
    if asked:
        print(f"infercts {metadata.version('infercts')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A conformance test suite for LLM inference hardware."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a CI job may have an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
