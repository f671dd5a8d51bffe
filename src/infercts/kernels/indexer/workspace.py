"""One buffer that many steps carve up anew."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, require

if TYPE_CHECKING:
    from infercts.protocol import Allocator

_ALIGNMENT = 256  # bytes
Shape = tuple[int, ...]


class Workspace:
    """It grows until it is locked, as it must be before a graph holds its address."""

    def __init__(self, allocator: Allocator, dtype: torch.dtype) -> None:
        self._allocator, self._dtype = allocator, dtype
        self._elements, self._locked = 0, False
        self._buffer: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self._elements * self._dtype.itemsize

    def reserve(self, *shapes: Shape) -> None:
        needed = self._offsets(shapes)[-1]
        if needed > self._elements:
            require(
                not self._locked,
                f"the step needs a workspace of {needed * self._dtype.itemsize:,} bytes, "
                f"but it was locked at {self.nbytes:,}",
            )
            self._elements, self._buffer = needed, None

    def lock(self) -> None:
        self._locked = True

    def views(self, *shapes: Shape) -> list[Tensor]:
        """Uninitialised tensors side by side. Those of the next call overlap them."""
        self.reserve(*shapes)
        if self._buffer is None:
            self._buffer = self._allocator((self._elements,), self._dtype)
        return [
            self._buffer[offset : offset + math.prod(shape)].view(shape)
            for offset, shape in zip(self._offsets(shapes), shapes, strict=False)
        ]

    def _offsets(self, shapes: tuple[Shape, ...]) -> list[int]:
        unit = _ALIGNMENT // self._dtype.itemsize
        return [0, *accumulate(ceil_div(math.prod(shape), unit) * unit for shape in shapes)]
