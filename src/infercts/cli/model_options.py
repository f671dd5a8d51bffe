"""--model and the options that say how it is served, for any command that takes them."""

from pathlib import Path
from typing import Annotated

import typer

Models = Annotated[
    list[Path] | None,
    typer.Option(help="Add cases at the shapes of this config.json or GGUF. May repeat."),
]
Tp = Annotated[int | None, typer.Option(help="Cards that share the model. Default: 1.")]
KvDtype = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Its cache: auto, bfloat16, float16 or fp8.")
]
MaxLen = Annotated[
    str | None, typer.Option(metavar="TOKENS", help="Its longest context. Default: its own.")
]


def for_pytest(model: Models, tp: Tp, kv_dtype: KvDtype, max_len: MaxLen) -> list[str]:
    given = [("model", path) for path in model or ()]
    serving = ("tp", tp), ("kv-dtype", kv_dtype), ("max-len", max_len)
    return [f"--{name}={value}" for name, value in (*given, *serving) if value is not None]
