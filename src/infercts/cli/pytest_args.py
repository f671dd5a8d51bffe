"""What a command must know of the arguments that it passes on to pytest."""

import os
import shlex
from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import typer

PassedOn = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- PYTEST ARGS]", help="Passed on; -m, -k and paths narrow the run."),
]
_LAST_FAILED = "--lf", "--last-failed"
_FLAGS = {
    "is_listing": "-h --help -V --version --co --collect-only --collectonly --markers --fixtures "
    "--funcargs --fixtures-per-test --setup-only --setuponly --setup-plan --setupplan "
    "--pin-must-pass",
    "shows_output": "-v --verbose -s --pdb --trace --setup-show",
    "last_failed": " ".join(_LAST_FAILED),
    "other": "-q -x -l",
}
_VALUED = {
    "shows_output": "--capture --durations --tb -r",
    "has_own_workers": "--tx",
    "adds_cases": "--model --regressions --allocator-logs --cases --backend",
    "other": "-k -m -n -o -p -W",
}


@dataclass
class PytestArgs:
    words: list[str]
    is_listing: bool = False  # it runs no case
    shows_output: bool = False  # it asks for something that only pytest prints
    last_failed: bool = False
    has_own_workers: bool = False
    adds_cases: bool = False

    @classmethod
    def read(cls, given: Sequence[str] | None) -> "PytestArgs":
        parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for name, flags in _FLAGS.items():
            parser.add_argument(*flags.split(), dest=name, action="store_true")
        for name, flags in _VALUED.items():
            parser.add_argument(*flags.split(), dest=name, nargs="?", const=True)
        found = {}
        with suppress(ArgumentError, ValueError):  # pytest will say what is wrong
            words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *(given or ())]
            found = vars(parser.parse_known_args(words)[0])
        facts = {name: bool(value) for name, value in found.items() if name != "other"}
        # pytest keeps its last failures in a cache, and a command in its last result.
        return cls([word for word in given or () if word not in _LAST_FAILED], **facts)

    def with_workers(self) -> list[str]:
        """Even on one core, so that a segfault fails one case and not the run."""
        return ["-p", "xdist", *([] if self.has_own_workers else ["-n", "auto"]), *self.words]
