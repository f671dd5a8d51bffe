"""Writes GGUFs whose weights are a hole in the file, and so are all zero."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy

from infercts.memory.header import Header, Metadata
from infercts.memory.units import round_up

Tensors = Mapping[str, tuple[tuple[int, ...], Any]]  # each one's shape, the row first, and type
_ALIGNMENT = 32
_FIRST_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_header(path: Path, header: Header, vocabulary: int = 0) -> Path:
    tensors = {weight.name: (weight.shape, weight.type) for weight in header.weights}
    return write_gguf(path, header.architecture, header.metadata, tensors, vocabulary)


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Metadata,
    tensors: Tensors,
    vocabulary: int = 0,
    general: Metadata | None = None,
) -> Path:
    """llama.cpp can load the file only if it is given the size of its `vocabulary`."""
    writer = gguf.GGUFWriter(path, architecture)
    adders: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    keys = {f"{architecture}.{key}": value for key, value in metadata.items()} | (general or {})
    for key, value in keys.items():
        if not isinstance(value, list):
            adders[type(value)](key, value)
        elif all(abs(item) < 2**31 for item in value):  # wider ones are hash seeds
            writer.add_array(key, value)
    if vocabulary:
        _add_vocabulary(writer, vocabulary)
    data = 0
    for name, (shape, kind) in tensors.items():
        # A type that the package does not know takes a byte an element here.
        block, block_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 1))
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape[::-1], numpy.dtype("float32"), size, kind)
        data += round_up(size, _ALIGNMENT)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, round_up(path.stat().st_size, _ALIGNMENT) + data)
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    words = [f"word{number}" for number in range(size - len(_FIRST_TOKENS))]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_FIRST_TOKENS + words)
    writer.add_token_scores([0.0] * size)
    special = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256]
    writer.add_token_types([int(kind) for kind in special + [kinds.NORMAL] * len(words)])
