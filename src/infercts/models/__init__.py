"""Reads a user's model into the shapes that one card sees when it is served. Imports no torch."""

import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import json
from msgspec.structs import replace

from infercts.errors import InputError, unknown
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.units import token_count
from infercts.models import needs, shapes
from infercts.models.fields import read_json
from infercts.models.gguf import config_of_header
from infercts.models.hugging_face import decoder_fields, shapes_of_config
from infercts.models.shapes import Shapes

__all__ = ["Shapes", "read_model"]

_CONFIG, _QUANTIZATION = "config.json", "hf_quant_config.json"
_KV_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
    **dict.fromkeys(("fp8", "fp8_e4m3"), "fp8"),
}
_LEAST_LEN, _MOST_PAGE_SIZE = 16, 8192
_INDEXER_PAGE_SIZES = 64, 128, 256
_LIST_OF = {
    shapes.Attention: "attention",
    shapes.Convolution: "convolutions",
    shapes.Linear: "linears",
    shapes.Router: "routers",
    shapes.Experts: "experts",
    shapes.Latent: "latent",
    shapes.Delta: "delta",
    shapes.Rope: "ropes",
    shapes.Norm: "norms",
    shapes.Activation: "activations",
    shapes.GatedNorm: "gated_norms",
    shapes.Gate: "gates",
}


def read_model(
    path: Path,
    tp: int = 1,
    kv_dtype: str = "auto",
    max_len: str | None = None,
    page_size: int | None = None,
) -> Shapes:
    """`path` is a GGUF, a config.json, or the folder of one. `max_len` may read `32k`."""
    if (cache := _KV_DTYPES.get(kv_dtype.lower())) is None:
        raise InputError(unknown("--kv-dtype", kv_dtype, _KV_DTYPES))
    if tp < 1:
        raise InputError(f"--tp is {tp}, and must be 1 or more")
    length = None if max_len is None else token_count(max_len) or 0
    if length is not None and length < _LEAST_LEN:
        raise InputError(f"--max-len is {max_len!r}, and must be {_LEAST_LEN} tokens or more")
    if page_size is not None and not 1 <= page_size <= _MOST_PAGE_SIZE:
        raise InputError(f"--page-size is {page_size}, and must be 1 to {_MOST_PAGE_SIZE} tokens")
    path = path / _CONFIG if path.is_dir() else path
    try:
        config, beside, untested, contents = _contents_of(path)
        model = shapes_of_config(config, beside, tp, cache, length)
    except InputError:
        raise
    except ValueError as problem:
        raise InputError(f"{path}: {problem}") from None
    if model.max_len < _LEAST_LEN:
        raise InputError(f"{path}: it gives no context length, so pass --max-len")
    settings = {
        f"tp{tp}": tp > 1,
        cache: cache != "auto",
        f"len{length}": length,
        f"page{page_size}": page_size,
    }
    model = _with_lists(replace(model, page_size=page_size))
    untested = [*_beyond_the_cases(model), *model.untested, *untested]
    return replace(
        model,
        name="-".join([_name_of(path), *(word for word, is_set in settings.items() if is_set)]),
        digest=hashlib.sha256(contents).hexdigest(),
        untested=tuple(dict.fromkeys([*untested, *[needs.COLLECTIVES] * (tp > 1), needs.ALWAYS])),
    )


def _contents_of(path: Path) -> tuple[dict[str, Any], dict[str, Any], list[str], bytes]:
    """The decoder's fields, hf_quant_config.json, what neither can say, and what to digest."""
    if _is_gguf(path):
        header = read_gguf(path)
        config, untested = config_of_header(header, str(path))
        return config, {}, untested, json.encode(replace(header, file=""))
    config, contents = read_json(path)
    other = path.with_name(path.name.removesuffix(_CONFIG) + _QUANTIZATION)
    beside, more = read_json(other) if other.exists() else ({}, b"")
    return decoder_fields(config), beside, [], contents + more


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


def _with_lists(model: Shapes) -> Shapes:
    """Gathers the layers' parts by type. Each shape keeps the first name that it has."""
    lists: dict[str, dict[Any, Any]] = {name: {} for name in _LIST_OF.values()}
    indexers, uses = [], Counter[tuple[type, str]]()
    for layer in model.layers:
        for part in layer.parts:
            if isinstance(part, shapes.Indexer):
                indexers.append(part)
            elif isinstance(part, shapes.Convolution):
                lists["convolutions"][part] = part
            elif (shape := replace(part, name="")) not in (known := lists[_LIST_OF[type(part)]]):
                is_ambiguous = isinstance(part, shapes.Linear) and "-" not in part.name
                name = f"{layer.kind}-{part.name}" if is_ambiguous else part.name
                name = part.name if part.name == layer.kind else name
                uses[type(part), name] += 1
                count = uses[type(part), name]
                known[shape] = replace(part, name=f"{name}{count}" if count > 1 else name)
    ratios = tuple(sorted({ratio for indexer in indexers for ratio in indexer.ratios}))
    page_size = model.page_size if model.page_size in _INDEXER_PAGE_SIZES else None
    return replace(
        model,
        indexer=replace(indexers[0], ratios=ratios, page_size=page_size) if indexers else None,
        **{name: tuple(parts.values()) for name, parts in lists.items()},
    )


def _beyond_the_cases(model: Shapes) -> list[str]:
    untested = []
    if model.indexer and (most := model.indexer.most_tokens) < model.max_len:
        untested.append(f"its indexer beyond {most} tokens")
    if model.indexer and model.indexer.page_size != model.page_size:
        untested.append(f"its indexer with pages of {model.page_size} tokens; others are tested")
    if (most := min((it.most_keys for it in model.attention), default=2**31)) < model.max_len:
        untested.append(f"contexts of more than {most} tokens")
    return untested
