"""Gathers the commands."""

from importlib import metadata
from typing import Annotated

import typer

from infercts.cli.compile import compile_
from infercts.cli.faults import faults
from infercts.cli.qualify import qualify
from infercts.cli.start import MEMORY_COMMANDS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(qualify)
app.command("compile")(compile_)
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
