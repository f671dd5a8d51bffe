"""Gathers the commands, and turns bad input into one line and exit status 2."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from infercts.cli.kit import BAD_USAGE
from infercts.cli.qualify import qualify
from infercts.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(qualify)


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


def main() -> None:
    try:
        app(prog_name="infercts")
    except InputError as problem:
        print(f"ERROR: {problem}", file=sys.stderr)
        sys.exit(BAD_USAGE)
