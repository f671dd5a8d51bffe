"""Tensors in guarded memory: every byte around and between their elements is known."""

import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.harness.cases import booking
from infercts.harness.cases.booking import NoRoom, NotBooked
from infercts.harness.cases.edges import Edge, Side, mapped_bytes

GUARD_BYTES = 4096
VECTOR_BYTES = 16  # the alignment that a tensor keeps at the end of a mapping
FAR_ELEMENTS, FAR_BYTES = 2**31, 2**32  # a far offset is past both
_ALIGNMENT = 16  # elements; what engines keep, and what Triton specialises on
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie. Its rows are its slices along the outermost dimension."""

    order: Sequence[int] | None = None  # the other dimensions, outermost first
    padded: bool = False  # gaps between the rows of every dimension, and a storage offset
    gap_scale: int = 1  # with `padded`, a factor on the innermost gap
    dense_rows: bool = False  # with `padded`, gaps between whole rows only
    odd: bool = False  # no unit stride and no alignment
    far: bool = False  # rows so far apart that the last eighth lie at far offsets
    first_row: int = 0  # rows that precede the given ones, and are never touched
    outermost: int = 0  # it changes places with dimension 0, for `order` too

    def strides(self, shape: Sequence[int]) -> list[int]:
        strides = [0] * len(shape)
        inner_first = list(self.order or range(1, len(shape)))[::-1]
        step = 3 if self.odd else 1
        for dim in inner_first:
            strides[dim] = step
            gap = _ALIGNMENT * self.gap_scale if dim == inner_first[0] else 1
            step *= max(shape[dim], 1) + (gap if self.padded and not self.dense_rows else 0)
        if self.padded and inner_first:
            step += 3 * _ALIGNMENT
        strides[0] = step | 1 if self.odd else step
        return strides


def first_far_page(page: Tensor) -> int:
    """A contiguous pool reaches huge offsets by holding this many unused pages first."""
    return FAR_BYTES // page.nbytes + 1


def nan_byte(dtype: torch.dtype) -> int:
    """Repeated, it is NaN in this float type, and -1 in an integer."""
    return 0x80 if dtype == torch.float8_e4m3fnuz else 0xFF


def _book(size: int, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.memory_reserved() + mapped_bytes() + size
        if not booking.own.grow_to(total):
            raise NotBooked(total)


def allocate_bytes(size: int, device: torch.device, fill: int, sparse: bool = False) -> Tensor:
    _book(size, device)
    if not sparse or device.type != "cpu":
        try:
            return torch.full((size,), fill, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise NoRoom(f"the card has no room for a tensor of {size / 2**30:.1f} GiB") from None
    # Address space only: pages that nothing touches cost no memory.
    pool = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pool.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pool, dtype=torch.uint8)


class Guarded:
    """Device bytes between two guard bands. On the side `edge`, the mapping ends instead."""

    def __init__(
        self,
        size: int,
        device: torch.device,
        fill: int,
        sparse: bool = False,
        edge: Side | None = None,
        alignment: int = VECTOR_BYTES,
    ) -> None:
        self._fill, self._first = fill, 0 if edge == "start" else GUARD_BYTES
        total = self._first + size + (-size % alignment if edge == "end" else GUARD_BYTES)
        self.edge = None
        if edge:
            _book(total, device)
            self.edge = Edge(total, device, edge)
            self._whole = self.edge.bytes
        else:
            self._whole = allocate_bytes(total, device, fill, sparse)
        self._bands = self._whole[: self._first], self._whole[self._first + size :]
        for band in self._bands:
            band.fill_(fill)

    def view(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], start: int = 0
    ) -> Tensor:
        """A tensor from byte `start` on, with a storage offset."""
        offset = (self._first + start) // dtype.itemsize
        storage = self._whole.untyped_storage()
        return self._whole.new_empty(0, dtype=dtype).set_(storage, offset, shape, strides)

    def view_from_zero(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        """A tensor whose storage starts where it does."""
        storage = self._whole.untyped_storage()[self._first :]
        return self._whole.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def changed_guard_bytes(self) -> int:
        return sum(int((band != self._fill).sum()) for band in self._bands)


class Buffer:
    """A tensor on the device, with a compact image on the host of what its rows should hold."""

    def __init__(
        self,
        values: Tensor,
        layout: Layout,
        device: torch.device,
        fill: int,
        edge: Side | None = None,
    ) -> None:
        self._outermost, self.size, self.fill = layout.outermost, values.nbytes, fill
        values = self._turned(values)
        rows, item = len(values), values.element_size()
        self._dtype, self._shape = values.dtype, values.shape
        self._strides, self._shift = layout.strides(values.shape), int(layout.odd)
        row_bytes = self._strides[0] * item
        self._image = torch.full((rows, row_bytes), fill, dtype=torch.uint8)
        self._elements(self._image).copy_(values)

        pitch = self._strides[0]
        if layout.far and rows > 1:
            far, first_far_row = max(FAR_ELEMENTS, FAR_BYTES // item), -(-(rows - 1) * 7 // 8)
            pitch = max(pitch, -(-far // (first_far_row * _ALIGNMENT)) * _ALIGNMENT + layout.odd)
        skipped = layout.first_row * pitch * item
        size = skipped + max(rows - 1, 0) * pitch * item + row_bytes
        self._memory = Guarded(size, device, fill, sparse=layout.far or skipped > 0, edge=edge)
        self.edge = self._memory.edge
        self.rows = self._memory.view(torch.uint8, (rows, row_bytes), (pitch * item, 1), skipped)
        shape, strides = (layout.first_row + rows, *values.shape[1:]), (pitch, *self._strides[1:])
        if layout.padded or layout.odd:
            placed = self._memory.view(values.dtype, shape, strides, self._shift * item)
        else:
            placed = self._memory.view_from_zero(values.dtype, shape, strides)
        self.tensor = self._turned(placed)
        self.restore()

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, self._outermost)

    def _elements(self, image: Tensor) -> Tensor:
        return image.view(-1).view(self._dtype).as_strided(self._shape, self._strides, self._shift)

    def elements_in(self, images: Tensor) -> Tensor:
        """A view of the elements in a stack of copies of `rows`."""
        flat = images.flatten(1).view(self._dtype)[:, self._shift :]
        stacked = flat.as_strided((len(flat), *self._shape), (flat.stride(0), *self._strides))
        return stacked.transpose(1, 1 + self._outermost)

    def restore(self) -> None:
        self.rows.copy_(self._image)

    def keep(self) -> None:
        """Its present contents are from now on those that it should hold."""
        self._image = self._snapshot()

    def overwrite(self, values: Tensor | None) -> None:
        """Other contents until the next restore: the given ones, or zeros."""
        if values is None:
            self.rows.zero_()
        else:
            self.tensor.copy_(values)

    def read(self) -> Tensor:
        """The given rows as they are now, on the host."""
        return self._turned(self._elements(self._snapshot()))

    def _snapshot(self) -> Tensor:
        return torch.empty_like(self._image).copy_(self.rows)

    def changes(self) -> tuple[Tensor | None, int]:
        """Which elements differ from the image (None if none does), and how many other bytes."""
        now, stray = self._snapshot(), self._memory.changed_guard_bytes()
        if torch.equal(now, self._image):
            return None, stray
        item = self._dtype.itemsize
        differs = (now != self._image).view(-1, item).sum(1)
        inside = differs.as_strided(self._shape, self._strides, self._shift)
        stray += int(differs.sum() - inside.sum())
        return (self._turned(inside) > 0 if inside.any() else None), stray

    def stray_bytes(self) -> int:
        """The second of those, which alone is much quicker to find where many elements differ."""
        stray = self._memory.changed_guard_bytes()
        if self._image.numel() == self.size:
            return stray
        now = self._snapshot()
        self._elements(now).copy_(self._elements(self._image))
        return stray if torch.equal(now, self._image) else stray + int((now != self._image).sum())
