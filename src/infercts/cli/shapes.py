"""`infercts shapes`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from infercts.cli import run_options as shared
from infercts.errors import OptionError
from infercts.models import Shapes, read_model
from infercts.models.describe import describe


def shapes(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="MODEL", help="A config.json, its folder, or a GGUF."),
    ] = None,
    model: Annotated[list[Path] | None, typer.Option(help="The same, as `qualify` has it.")] = None,
    tp: shared.Tp = None,
    kv_dtype: shared.KvDtype = None,
    max_len: shared.MaxLen = None,
    page_size: shared.PageSize = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a model.")] = False,
) -> None:
    """Show the operations of a model's step that --model would test, and what it would not."""
    if not (given := [*(paths or ()), *(model or ())]):
        raise OptionError("name a model: a config.json, its folder, or a GGUF")
    settings = 1 if tp is None else tp, kv_dtype or "auto", max_len, page_size
    models = [read_model(path.expanduser(), *settings) for path in given]
    if as_json:
        print(*(msgspec.json.encode(it).decode() for it in models), sep="\n")
    else:
        print(*("\n".join(_lines(it)) for it in models), sep="\n\n")


def _lines(model: Shapes) -> Iterator[str]:
    cache = "fp8" if model.fp8_cache else model.dtype
    pages = f", pages of {model.page_size} tokens" if model.page_size else ""
    yield f"{model.name}: {model.dtype}, {cache} cache, up to {model.max_len} tokens{pages}"
    for layer in model.layers:
        layers = f"{layer.count} layer{'s' * (layer.count > 1)}"
        yield f"\n{layer.kind} ({layers if layer.count else 'only for speculative decoding'})"
        for role, operations, sizes in describe(layer, model):
            yield f"  {role:<18} {operations:<32} {sizes}"
    yield "\nNeeded, but not tested:"
    yield from (f"  {need}" for need in model.untested)
