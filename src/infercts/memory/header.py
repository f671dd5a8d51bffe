"""What a GGUF says about its model, and the small file that keeps it without the weights."""

import lzma
from pathlib import Path

import msgspec

from infercts.errors import InputError

FORMAT = 1
SUFFIX = ".header.xz"
_MAX_STORED_BYTES = 16 * 2**20

Number = bool | int | float
Metadata = dict[str, Number | str | list[Number]]


class Weight(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str
    shape: tuple[int, ...]  # the row first
    type: int
    size: int
    shard: int
    offset: int


class Header(msgspec.Struct, frozen=True, eq=False, kw_only=True):
    format: int = FORMAT
    file: str
    architecture: str
    metadata: Metadata  # without the architecture's prefix
    weights: list[Weight]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size for weight in self.weights)


def stored(header: Header) -> bytes:
    return lzma.compress(msgspec.json.encode(header))


def read_stored(path: Path) -> Header:
    try:
        with lzma.open(path) as file:
            header = msgspec.json.decode(file.read(_MAX_STORED_BYTES), type=Header)
    except (OSError, EOFError, lzma.LZMAError, msgspec.DecodeError) as problem:
        raise InputError(f"{path}: cannot read this model header: {problem}") from None
    if header.format != FORMAT:
        raise InputError(f"{path}: its format is {header.format}, and this release reads {FORMAT}")
    return header
