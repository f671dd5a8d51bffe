"""The options that `qualify` and `check` share."""

from pathlib import Path
from typing import Annotated

import typer

from infercts.errors import InputError, OptionError, unknown
from infercts.targets import all_targets

DEFAULT_OUT = Path("infercts-results")

Rehearse = Annotated[
    bool, typer.Option("--rehearse", help="Run --target's cases even without its card.")
]
Backend = Annotated[
    str | None,
    typer.Option(help="The kernels under test: a name, or module[:attribute]. Default: builtin."),
]
Seed = Annotated[int | None, typer.Option(help="Seeds every case's inputs. Default: 0.")]
Waivers = Annotated[Path | None, typer.Option(help="A YAML file of known failures.")]
Baseline = Annotated[
    Path | None, typer.Option(help="An earlier result, whose times the kernels must keep.")
]
Require = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Exit 10 unless the result reaches this verdict, or holds all of this subject or "
        "operation. May repeat.",
    ),
]
Models = Annotated[
    list[Path] | None,
    typer.Option(help="Add cases at the shapes of this config.json or GGUF. May repeat."),
]
Cases = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Your own cases, in YAML. May repeat."),
]
Reproducers = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Save failing cases here, as tensors and a script for a bug report."
    ),
]
Tp = Annotated[int | None, typer.Option(help="Cards that share the model. Default: 1.")]
KvDtype = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Its cache: auto, bfloat16, float16 or fp8.")
]
MaxLen = Annotated[
    str | None, typer.Option(metavar="TOKENS", help="Its longest context. Default: its own.")
]
PageSize = Annotated[
    int | None,
    typer.Option(metavar="TOKENS", help="A page of its caches. Default: one in the scope."),
]


def for_pytest(**options: object) -> list[str]:
    """None is left out, and a list repeats its option."""
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
    ]


def check_target(name: str | None) -> None:
    try:
        known = all_targets()
    except InputError:  # a bad file is no mistyped option: the run meets it, and records it
        return
    if name is not None and name not in known:
        raise OptionError(unknown("target", name, known))
