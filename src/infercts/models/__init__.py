"""Reads a user's model into the shapes that one card sees when it is served. Imports no torch."""

import hashlib
import re
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from infercts.errors import InputError, unknown
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.units import token_count
from infercts.models import needs
from infercts.models.gguf import shapes_of_header
from infercts.models.hugging_face import shapes_of_config
from infercts.models.shapes import Attention, Shapes

__all__ = ["Shapes", "read_model"]

_CONFIG = "config.json"
_KV_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
    **dict.fromkeys(("fp8", "fp8_e4m3"), "fp8"),
}
_LEAST_LEN, _MOST_HEADS, _MOST_HEAD_SIZE = 16, 1024, 2048


def read_model(
    path: Path, tp: int = 1, kv_dtype: str = "auto", max_len: str | None = None
) -> Shapes:
    """`path` is a GGUF, a config.json, or the folder of one. `max_len` may read `32k`."""
    if (cache := _KV_DTYPES.get(kv_dtype.lower())) is None:
        raise InputError(unknown("--kv-dtype", kv_dtype, _KV_DTYPES))
    if tp < 1:
        raise InputError(f"--tp is {tp}, and must be 1 or more")
    length = None if max_len is None else token_count(max_len) or 0
    if length is not None and length < _LEAST_LEN:
        raise InputError(f"--max-len is {max_len!r}, and must be {_LEAST_LEN} tokens or more")
    path = path / _CONFIG if path.is_dir() else path
    if _is_gguf(path):
        header = read_gguf(path)
        whole, contents = shapes_of_header(header, str(path)), json.encode(replace(header, file=""))
    else:
        whole, contents = shapes_of_config(path), path.read_bytes()
    if (length or whole.max_len) < _LEAST_LEN:
        raise InputError(f"{path}: it gives no context length, so pass --max-len")
    settings = (
        [f"tp{tp}"] * (tp > 1) + [cache] * (cache != "auto") + [f"len{length}"] * bool(length)
    )
    served = replace(
        whole,
        name="-".join([_name_of(path), *settings]),
        digest=hashlib.sha256(contents).hexdigest(),
        dtype=whole.dtype if cache in ("auto", "fp8") else cache,
        fp8_cache=cache == "fp8",
        max_len=length or whole.max_len,
    )
    try:
        return _on_one_card(served, tp)
    except InputError as problem:
        raise InputError(f"{path}: {problem}") from None


def _is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None


def _name_of(path: Path) -> str:
    name = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    if path.name == _CONFIG:
        folder = path.parent.resolve()
        # The hub's cache keeps it in models--OWNER--NAME/snapshots/COMMIT.
        in_cache = folder.parent.name == "snapshots"
        name = folder.parents[1].name.rpartition("--")[2] if in_cache else folder.name
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-") or "model"


def _on_one_card(whole: Shapes, tp: int) -> Shapes:
    attention: list[Attention] = []
    for kind in whole.attention:
        (query, kv), sizes = kind.heads, kind.head_size
        if query % kv or query > _MOST_HEADS or not 0 < min(sizes) <= max(sizes) <= _MOST_HEAD_SIZE:
            raise InputError(f"{query} query and {kv} KV heads of size {sizes[0]} cannot be right")
        alike = sum(other.name.rstrip("0123456789") == kind.name for other in attention)
        attention.append(
            replace(kind.shared_by(tp), name=f"{kind.name}{alike + 1 if alike else ''}")
        )
    untested = [*whole.untested, *[needs.COLLECTIVES] * (tp > 1), needs.ALWAYS]
    if (most := min((kind.most_keys for kind in attention), default=whole.max_len)) < whole.max_len:
        untested.insert(0, f"contexts of more than {most} tokens")
    if whole.indexer and (most := whole.indexer.most_tokens) < whole.max_len:
        untested.insert(0, f"its indexer beyond {most} tokens")
    return replace(
        whole,
        attention=tuple(attention),
        convolutions=tuple(replace(c, heads=max(c.heads // tp, 1)) for c in whole.convolutions),
        untested=tuple(untested),
    )
