"""The start of every reproducer. It is copied, so it imports only torch and Python's library."""

import dataclasses
import importlib
import itertools
import json
import mmap
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

GUARD = 4096
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
TYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"}


def load_tensors(path: Path) -> dict[str, Tensor]:
    """As safetensors.torch.load_file does."""
    data = path.read_bytes()
    length, tensors = int.from_bytes(data[:8], "little"), {}
    for name, entry in json.loads(data[8 : 8 + length]).items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        raw = torch.frombuffer(bytearray(data[start:end] + bytes(8)), dtype=torch.uint8)[:-8]
        tensors[name] = raw.view(getattr(torch, TYPES[entry["dtype"]])).reshape(entry["shape"])
    return tensors


def load_backend(location: str) -> Any:
    module, _, attribute = location.partition(":")
    sys.path.append(str(Path(module).parent))
    if module.endswith(".py"):
        found: Any = SimpleNamespace(**runpy.run_path(module))
    else:
        found = importlib.import_module(module)
    for part in filter(None, attribute.split(".")):
        found = getattr(found, part)
    return found() if isinstance(found, type) else found


def record(path: str, /, **fields: Any) -> Any:
    """One of infercts' records, or a stand-in where that is not installed."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)(**fields)
    except ImportError:
        return dataclasses.make_dataclass(name, fields)(**fields)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.element_size()])


class Memory:
    """A tensor's storage. The bytes around its elements hold `fill`.

    `rows` is (count, bytes of each, bytes from one to the next, first byte).
    """

    def __init__(self, name: str, device: str, size: int, fill: int, rows: Sequence[int]) -> None:
        self.name, self.fill, total = name, fill, size + 2 * GUARD
        if device == "cpu":  # pages that nothing touches then cost no memory
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000 * (sys.platform == "linux")
            whole = torch.frombuffer(mmap.mmap(-1, total, flags=flags), dtype=torch.uint8)
        else:
            whole = torch.full((total,), fill, dtype=torch.uint8, device=device)
        count, width, pitch, start = rows[0], rows[1], rows[2], GUARD + rows[3]
        end = start + max(count - 1, 0) * pitch + width * (count > 0)
        self.parts = [whole[:GUARD], whole[start - GUARD : start], whole[end : end + GUARD]]
        self.parts.append(whole.as_strided((count, width), (pitch, 1), start))
        for part in self.parts:
            part.fill_(fill)
        self.whole, self.storage = whole, whole.untyped_storage()[GUARD:]

    def view(self, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
        return self.whole.new_empty(0, dtype=dtype).set_(self.storage, offset, shape, strides)

    def holding(self, values: Tensor, *layout: Any) -> "Memory":
        """Where the tensor has more rows than `values`, the first are never touched."""
        self.tensor = self.view(*layout)
        self.elements = self.tensor[len(self.tensor) - len(values) :]
        self.write(values)
        return self

    def write(self, values: Tensor) -> None:
        self.written = bits(values)
        bits(self.elements).copy_(self.written)

    def read(self) -> Tensor:
        return bits(self.elements).cpu().clone().view(self.tensor.dtype)

    def assert_unchanged(self) -> None:
        assert torch.equal(bits(self.read()), self.written), f"the input {self.name} was changed"

    def assert_guards(self) -> None:
        filled = torch.full((self.elements.element_size(),), self.fill, dtype=torch.uint8)
        values = bits(self.read())
        bits(self.elements).fill_(filled.view(values.dtype).item())
        stray = any((part != self.fill).any() for part in self.parts)
        bits(self.elements).copy_(values)
        assert not stray, f"bytes around {self.name} were overwritten"


class Workspaces:
    """Each round of planning gets the same memory, whose bytes start as `dirt`."""

    def __init__(self, device: str, dirt: int) -> None:
        self.device, self.dirt = device, dirt
        self.memories: dict[Any, Memory] = {}

    def new_round(self) -> Callable[[Sequence[int], torch.dtype], Tensor]:
        ordinals = itertools.count()

        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if (key := (next(ordinals), tuple(shape), dtype)) not in self.memories:
                like = torch.empty(tuple(shape), dtype=dtype, device="meta")
                size = like.numel() * dtype.itemsize
                memory = Memory("a workspace", self.device, size, 1, (1, size, size, 0))
                memory.holding(torch.full((size,), self.dirt).byte(), torch.uint8, [size], [1], 0)
                memory.tensor = memory.view(dtype, like.shape, like.stride(), 0)
                self.memories[key] = memory
            return self.memories[key].tensor

        return allocate

    def assert_guards(self) -> None:
        stray = any((part != 1).any() for it in self.memories.values() for part in it.parts[:-1])
        assert not stray, "bytes around a workspace were overwritten"


def assert_right(name: str, got: Tensor, expected: Tensor, bound: Tensor | None = None) -> None:
    """Without a bound, they must be identical."""
    got = got.cpu()
    wrong = (
        bits(got) != bits(expected)
        if bound is None
        else ~((got.double() - expected).abs() <= bound)
    )
    at = tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None
    assert at is None, (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The first is {name}{list(at)}: "
        f"got {got[at].item()}, expected {expected[at].item()}, "
        f"bound {0 if bound is None else bound.expand_as(got)[at].item()}"
    )


def main(run: Callable[..., None], folder: Path, backend: str, switches: dict[str, str]) -> None:
    for name, value in switches.items():
        os.environ.setdefault(name, value)
    if "TRITON_INTERPRET" in switches:
        try:
            importlib.import_module("infercts.harness.cases.interpreter").install()
        except ImportError:
            print("Without infercts, Triton kernels on the CPU may get bf16 and fp8 wrong.")
    run(load_backend([*sys.argv[1:], backend][0]), load_tensors(folder / "tensors.safetensors"))
    print("The failure did not happen.")
