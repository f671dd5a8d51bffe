"""Reads the header of a GGUF and of its other shards, and none of the weights."""

import math
import mmap
import re
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from infercts.errors import InputError
from infercts.memory.header import Header, Metadata, Weight
from infercts.memory.units import MIB, TENSOR_TYPES, round_up

MAX_HEADER_BYTES = 48 * MIB
MAX_TENSORS = 32768
MAX_KEYS = 4096
MAX_SHARDS = 1024
_LONGEST_KEPT = 512  # longer texts and arrays are vocabularies and templates, which size nothing

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_RUN = 256


class _Malformed(Exception):
    pass


def read_gguf(path: Path, others: Sequence[Path] = ()) -> Header:
    """`path` may be any one of the model's shards. `others` are the files of `--shard`."""
    metadata, weights = _read_file(path, 0)
    paths = [path]
    if (shards := metadata.get("split.count", 1)) not in (0, 1):
        paths = _shard_paths(path, shards, others)
        path, weights = paths[0], []
        for index, shard in enumerate(paths):
            keys, more = _read_file(shard, index)
            if (keys.get("split.no"), keys.get("split.count")) != (index, shards):
                raise InputError(f"{shard}: its header does not say shard {index + 1} of {shards}")
            metadata, weights = keys if index == 0 else metadata, weights + more
            if len(weights) > MAX_TENSORS:
                raise InputError(f"{path}: its shards hold over {MAX_TENSORS} tensors, the limit")
        if (expected := metadata.get("split.tensors.count", len(weights))) != len(weights):
            raise InputError(f"{path}: its shards hold {len(weights)} tensors, not {expected}")
    for index, extra in enumerate((other for other in others if other not in paths), len(paths)):
        weights = list({w.name: w for w in weights + _read_file(extra, index)[1]}.values())
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError(f"{path}: the header has no general.architecture, so it is no model")
    own = {
        key.removeprefix(f"{architecture}."): value
        for key, value in metadata.items()
        if key.startswith(f"{architecture}.") or key == "general.name"
    }
    return Header(file=path.name, architecture=architecture, metadata=own, weights=weights)


def first_shard(path: Path) -> Path:
    """The one that llama-server must be given."""
    named = _SHARD.fullmatch(path.name)
    return path.with_name(f"{named[1]}-00001-of-{named[3]}.gguf") if named else path


def _shard_paths(path: Path, count: Any, elsewhere: Sequence[Path]) -> list[Path]:
    if not isinstance(count, int) or not 1 < count <= MAX_SHARDS:
        raise InputError(f"{path}: split.count is {count!r}, and the limit is {MAX_SHARDS}")
    named = _SHARD.fullmatch(path.name)
    if not named or int(named[3]) != count:
        raise InputError(
            f"{path}: it is one of {count} shards, which are found by name, so it must be "
            f"called NAME-0000N-of-{count:05}.gguf"
        )
    paths = [path.with_name(f"{named[1]}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
    paths = [next((o for o in elsewhere if o.name == own.name), own) for own in paths]
    for number, shard in enumerate(paths, 1):
        if not shard.exists():
            raise InputError(f"{shard}: shard {number} of {count} is missing")
    return paths


def _read_file(path: Path, shard: int) -> tuple[Metadata, list[Weight]]:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise _Malformed("it is a folder" if path.is_dir() else "it is not a regular file")
        if not size:
            raise _Malformed("it is empty")
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data,
        ):
            return _Cursor(data, size).header(shard)
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except _Malformed as problem:
        raise InputError(f"{path}: {problem}") from None


@cache
def _short_strings() -> re.Pattern[bytes]:
    """Passes over a run of tokens several times faster than a Python loop can."""
    one = b"|".join(b"\\x%02x\\0{7}.{%d}" % (length, length) for length in range(48))
    return re.compile(b"(?:%b){%d}" % (one, _RUN), re.DOTALL)


class _Cursor:
    def __init__(self, data: mmap.mmap, file_size: int) -> None:
        self._data, self._file_size, self._at = data, file_size, 0

    def header(self, shard: int) -> tuple[Metadata, list[Weight]]:
        if self._data[:4] != b"GGUF":
            pointer = self._data[:23] == b"version https://git-lfs"
            start = "it is a Git LFS pointer" if pointer else f"it starts with {self._data[:4]!r}"
            raise _Malformed(f"not a GGUF file: {start}")
        _, version, tensors, keys = self._unpack("4sIQQ")
        if version not in (2, 3):
            what = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise _Malformed(f"{what} is not supported, only little-endian versions 2 and 3")
        for count, limit, what in ((tensors, MAX_TENSORS, "tensors"), (keys, MAX_KEYS, "keys")):
            if count > limit:
                raise _Malformed(f"the header declares {count} {what}, and the limit is {limit}")
        metadata = {}
        for _ in range(keys):
            key = self._text()
            if (value := self._value(*self._unpack("I"))) is not None and key:
                metadata[key] = value
        entries = [self._tensor() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise _Malformed(f"general.alignment is {alignment!r}")
        return metadata, self._sized(entries, round_up(self._at, alignment), shard)

    def _skip(self, size: int) -> int:
        start, self._at = self._at, self._at + size
        if self._at > self._file_size:
            raise _Malformed(f"truncated or corrupt: the header runs past byte {self._file_size}")
        if self._at > MAX_HEADER_BYTES:
            raise _Malformed(
                f"the header is larger than the limit of {MAX_HEADER_BYTES // MIB} MiB"
            )
        return start

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        codes = f"<{codes}"
        return struct.unpack_from(codes, self._data, self._skip(struct.calcsize(codes)))

    def _text(self) -> str | None:
        (length,) = self._unpack("Q")
        start = self._skip(length)
        if length > _LONGEST_KEPT:
            return None
        return self._data[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._unpack(self._code(kind))[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            return self._skip_strings(count)
        if count <= _LONGEST_KEPT:
            return list(self._unpack(f"{count}{self._code(kind)}"))
        self._skip(count * struct.calcsize(self._code(kind)))
        return None

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _Malformed(f"corrupt: unknown value type {kind} before byte {self._at}")
        return _NUMBERS[kind]

    def _skip_strings(self, count: int) -> None:
        self._at = self._skip(8 * count)  # an absurd count fails at once
        data, length_at = self._data, struct.Struct("<Q").unpack_from
        while count:
            run = min(count, _RUN)
            count -= run
            if run == _RUN and (found := _short_strings().match(data, self._at)):
                self._at = found.end()
                continue
            at = self._at
            try:
                for _ in range(run):
                    at += 8 + length_at(data, at)[0]
            except (struct.error, OverflowError):
                at += 8
            self._skip(at - self._at)

    def _tensor(self) -> tuple[int, str, tuple[int, ...], int]:
        name = self._text()
        (rank,) = self._unpack("I")
        if not name or not 1 <= rank <= 4:
            raise _Malformed(f"corrupt: tensor {name!r} has {rank} dimensions")
        *shape, kind, offset = self._unpack(f"{rank}QIQ")
        return offset, name, tuple(shape), kind

    def _sized(
        self, entries: list[tuple[int, str, tuple[int, ...], int]], start: int, shard: int
    ) -> list[Weight]:
        entries.sort()
        available = self._file_size - start
        ends = [entry[0] for entry in entries[1:]] + [available]
        weights = []
        for (offset, name, shape, kind), end in zip(entries, ends, strict=False):
            size = max(end - offset, 1)  # an unknown type takes all up to the next tensor
            if kind in TENSOR_TYPES:
                _, block, block_size = TENSOR_TYPES[kind]
                size = math.prod(shape) * block_size // block
            weights.append(Weight(name, shape, kind, size, shard, offset))
        needed = max((weight.offset + weight.size for weight in weights), default=available)
        if needed > available:
            raise _Malformed(
                f"truncated: it has {self._file_size:,} bytes, and its tensors need "
                f"{start + needed:,}"
            )
        return weights
