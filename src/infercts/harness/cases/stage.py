"""The device memory of one attempt at a case, laid out under given serving conditions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.checks import Mismatch, first_true
from infercts.harness.cases.edges import SIDES, Edge
from infercts.harness.cases.memory import (
    VECTOR_BYTES,
    Buffer,
    Guarded,
    Layout,
    allocate_bytes,
    nan_byte,
)
from infercts.protocol import Allocator, Condition
from infercts.protocol.conditions import Conditions

ODD_TURNS = 3  # with odd strides, each inner dimension of a tensor is outermost once
_RAW_ALIGNMENT = 256  # of a workspace of bytes, which a backend carves up as it would an allocation
_HARMLESS_BYTE = 0x01  # next to 0 as a float, but a stray store of 0 still shows
_LARGE_FINITE_BYTE = 0x42  # 48.6 as fp32: a stale maximum that wins, where NaN might be ignored


class Stage:
    def __init__(
        self, conditions: Conditions, device: torch.device, seed: int, turn: int = 0, draw: int = 0
    ) -> None:
        self.conditions, self.device, self._turn = conditions, device, turn
        self._seed, self.draw = seed, draw  # 0 for the case's own contents
        self._edge = SIDES[turn] if Condition.UNMAPPED_EDGES in self else None
        self.buffers: dict[str, Buffer] = {}
        self.writable: set[str] = set()
        self.constants: set[str] = set()
        self.unordered: set[str] = set()  # outputs whose rows hold indices in any order, then -1
        self.dirt = (0xFF, _LARGE_FINITE_BYTE)[seed % 2] if Condition.DIRTY_SCRATCH in self else 0
        self._workspaces: dict[tuple[Any, ...], tuple[Guarded, Tensor]] = {}

    def __contains__(self, condition: Condition) -> bool:
        return condition in self.conditions

    def redrawn(self, draw: int) -> "Stage":
        """An empty stage like this one, for another draw of the contents."""
        return Stage(self.conditions, self.device, self._seed, self._turn, draw)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory that no kernel may use: NaN or -1 under poison, else zeros."""
        size = torch.Size(shape).numel() * dtype.itemsize
        fill = nan_byte(dtype) if Condition.POISON in self else 0
        return torch.full((size,), fill, dtype=torch.uint8).view(dtype).view(*shape)

    def place(self, name: str, values: Tensor, layout: Layout, writable: bool = False) -> Tensor:
        around = nan_byte(values.dtype) if Condition.POISON in self else _HARMLESS_BYTE
        self.buffers[name] = Buffer(values, layout, self.device, around, self._edge)
        if writable:
            self.writable.add(name)
        return self.buffers[name].tensor

    def input(
        self,
        name: str,
        values: Tensor,
        far: bool = False,
        writable: bool = False,
        contiguous: bool = False,
    ) -> Tensor:
        strided = Condition.STRIDED_IO in self and not contiguous
        far = far and strided and Condition.HUGE_OFFSETS in self
        # Rows of one shape get other strides in each tensor, so that none can stand for another's.
        alike = sum(x.tensor.shape[1:] == values.shape[1:] for x in self.buffers.values())
        layout = Layout(padded=strided, gap_scale=1 + alike, far=far)
        return self.place(name, values, self.odd_form(layout, values), writable)

    def constant(self, name: str, values: Tensor, **options: bool) -> Tensor:
        """An input that no step writes, such as a weight. A kernel may read it before it waits."""
        self.constants.add(name)
        return self.input(name, values, **options)

    def odd_form(self, layout: Layout, values: Tensor) -> Layout:
        """The layout as it is; or under odd strides, with this turn's dimension outermost."""
        if Condition.ODD_STRIDES not in self:
            return layout
        holds_indices = values.dtype in (torch.int32, torch.int64)
        stays = holds_indices or layout.first_row
        outermost = 0 if stays else (self._turn + 1) % values.dim()
        # The host's address space is free, so there every tensor is huge but a vector of indices.
        is_free = self.device.type == "cpu" and Condition.HUGE_OFFSETS in self
        spreads = is_free and not layout.first_row and values.dim() > holds_indices
        return replace(layout, odd=True, outermost=outermost, far=layout.far or spreads)

    def output(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        far: bool = False,
        contiguous: bool = False,
    ) -> Tensor:
        return self.input(name, self.blank(shape, dtype), far, True, contiguous)

    def read(self, name: str) -> Tensor:
        return self.buffers[name].read()

    def workspace(self) -> Allocator:
        """For one round of planning. Each round gets the same memory, as the last one left it."""
        ordinals = itertools.count()

        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            key = next(ordinals), tuple(shape), dtype
            if key not in self._workspaces:
                like = torch.empty(tuple(shape), dtype=dtype, device="meta")
                size = like.numel() * dtype.itemsize
                alignment = _RAW_ALIGNMENT if dtype.itemsize == 1 else VECTOR_BYTES
                memory = Guarded(size, self.device, _HARMLESS_BYTE, False, self._edge, alignment)
                memory.view(torch.uint8, [size], [1]).fill_(self.dirt)
                tensor = memory.view_from_zero(dtype, like.shape, like.stride())
                self._workspaces[key] = memory, tensor
            return self._workspaces[key][1]

        return allocate

    def workspaces(self) -> list[Tensor]:
        return [tensor for _, tensor in self._workspaces.values()]

    def open_edges(self) -> dict[str, Edge]:
        """Those beyond which memory is still mapped, by the name of their tensor."""
        edges = {name: buffer.edge for name, buffer in self.buffers.items()}
        for (number, shape, _), (memory, _) in self._workspaces.items():
            edges[f"workspace {number} {list(shape)}"] = memory.edge
        return {name: edge for name, edge in edges.items() if edge and edge.is_open}

    def unguarded(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """NaN or -1, with no image on the host: for timed inputs, which are too large for one."""
        size = math.prod(shape) * dtype.itemsize
        return allocate_bytes(size, self.device, nan_byte(dtype)).view(dtype).view(*shape)

    @contextmanager
    def holding(self, contents: Mapping[str, Tensor]) -> Iterator[None]:
        """Meanwhile the named tensors have these contents, and all others are zero."""
        for name, buffer in self.buffers.items():
            buffer.overwrite(contents.get(name))
        yield
        self.restore()

    def restore(self) -> None:
        for buffer in self.buffers.values():
            buffer.restore()

    def keep_outputs(self) -> None:
        """What the writable tensors hold now is what the next step starts from."""
        for name in self.writable:
            self.buffers[name].keep()

    def verify(self) -> None:
        """The conditions `guards` and `const-inputs`."""
        for name, buffer in self.buffers.items():
            is_output = name in self.writable
            changed, stray_bytes = (None, buffer.stray_bytes()) if is_output else buffer.changes()
            if stray_bytes and Condition.GUARDS in self:
                raise Mismatch(f"{stray_bytes} bytes around {name}'s elements were overwritten")
            if changed is None or Condition.CONST_INPUTS not in self:
                continue
            first = first_true(changed)
            raise Mismatch(
                f"the input {name} was changed in {int(changed.sum())} elements. The first, "
                f"{name}{list(first)}, is now {buffer.read()[first].item()}"
            )
        for (_, shape, _), (memory, _) in self._workspaces.items():
            if Condition.GUARDS in self and (stray_bytes := memory.changed_guard_bytes()):
                raise Mismatch(
                    f"{stray_bytes} bytes around the workspace {list(shape)} were overwritten"
                )
