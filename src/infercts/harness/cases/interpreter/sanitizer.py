"""Makes the interpreter less forgiving than it is.

Every access must fall on an element of one of the launch's tensors, lanes that a load leaves
undefined hold all ones (NaN, or -1), and programs run in a shuffled order.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Addresses = NDArray[np.int64]


class OutOfBounds(Exception):
    pass


class _Extent:
    """The bytes of one tensor's elements, without the gaps that its strides leave."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.base, self.shape = name, tensor.data_ptr(), list(tensor.shape)
        self.run = self.span = tensor.element_size()  # contiguous bytes; first to last byte
        self.leaps: list[tuple[int, int]] = []
        nested = True
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            stride *= tensor.element_size()
            if size == 1 or stride == 0:
                continue
            nested &= stride >= self.span
            if stride == self.run and not self.leaps:
                self.run *= size
            else:
                self.leaps.insert(0, (stride, size))
            self.span += stride * (size - 1)
        if not nested:  # overlapping windows have no unique coordinates
            self.run, self.leaps = self.span, []

    def holds(self, addresses: Addresses, width: int) -> NDArray[np.bool_]:
        offsets = addresses - self.base
        inside = offsets >= 0
        for stride, size in self.leaps:
            index = offsets // stride
            inside &= index < size
            offsets -= index * stride
        return inside & (offsets + width <= self.run)


def _tensors(name: str, value: Any) -> Iterator[_Extent]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _tensors(f"{name}[{index}]", item)
    elif isinstance(value, torch.Tensor):
        if value.numel():
            yield _Extent(name, value)
    elif hasattr(value, "base"):  # Triton's reinterpreted tensors and descriptors
        yield from _tensors(name, value.base)


def _check(extents: list[_Extent], access: str, pointers: Any, mask: Any) -> None:
    addresses = pointers.data.view(np.int64)
    if mask is not None:
        addresses, live = np.broadcast_arrays(addresses, mask.data)
        addresses = addresses[live.astype(bool, copy=False)]
    if not addresses.size:
        return
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    stray, low, high = addresses.ravel(), int(addresses.min()), int(addresses.max())
    for extent in extents:
        if extent.base <= high and low < extent.base + extent.span:
            stray = stray[~extent.holds(stray, width)]
            if not stray.size:
                return
    address, where = int(stray[0]), "the launch has no tensor"
    if extents:
        near = min(extents, key=lambda e: max(e.base - address, address - e.base - e.span))
        where = f"the nearest is `{near.name}` {near.shape}, and this is byte {address - near.base}"
    raise OutOfBounds(f"{access} of {stray.size} elements outside every argument: {where}")


def install(interpreter: ModuleType) -> None:
    _check_accesses(interpreter)
    _poison_undefined_lanes(interpreter)
    _shuffle_programs(interpreter.InterpreterBuilder)


def _check_accesses(interpreter: ModuleType) -> None:
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    to_host = executor._init_args_hst
    extents: list[_Extent] = []

    def to_host_recording(self: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = to_host(self, args, kwargs)
        named = [*zip(self.arg_names, args, strict=False), *kwargs.items()]
        extents[:] = [extent for name, value in named for extent in _tensors(name, value)]
        return args, kwargs

    def checked(method: Callable[..., Any], access: str, at: int, mask_at: int | None) -> Any:
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            _check(extents, access, args[at], None if mask_at is None else args[mask_at])
            return method(self, *args, **kwargs)

        return run

    executor._init_args_hst = to_host_recording
    builder.create_masked_load = checked(builder.create_masked_load, "load", 0, 1)
    builder.create_masked_store = checked(builder.create_masked_store, "store", 0, 2)
    builder.create_atomic_rmw = checked(builder.create_atomic_rmw, "atomic", 1, 3)
    builder.create_atomic_cas = checked(builder.create_atomic_cas, "atomic", 0, None)


def _poison_undefined_lanes(interpreter: ModuleType) -> None:
    builder = interpreter.InterpreterBuilder
    load = builder.create_masked_load

    def load_poisoning(self: Any, pointers: Any, mask: Any, other: Any, *a: Any, **kw: Any) -> Any:
        dtype = pointers.get_element_ty()
        if other is None and not dtype.is_ptr():
            stored = interpreter._get_np_dtype(dtype)
            byte = 0x80 if dtype.name in ("fp8e4b8", "fp8e5b16") else 0xFF
            lanes = np.full(pointers.data.size * stored.itemsize, byte, np.uint8).view(stored)
            other = interpreter.TensorHandle(lanes.reshape(pointers.data.shape), dtype)
        return load(self, pointers, mask, other, *a, **kw)

    builder.create_masked_load = load_poisoning


def _shuffle_programs(builder: Any) -> None:
    set_grid, set_program = builder.set_grid_dim, builder.set_grid_idx

    def set_grid_shuffled(self: Any, *grid: int) -> None:
        set_grid(self, *grid)
        in_order = list(itertools.product(*map(range, grid)))
        # Seeded by the grid alone, so that a case run by itself sees the same order.
        shuffled = random.Random(str(grid)).sample(in_order, len(in_order))
        self.shuffled_programs = iter(in_order[::-1] if shuffled == in_order else shuffled)

    builder.set_grid_dim = set_grid_shuffled
    builder.set_grid_idx = lambda self, *_: set_program(self, *next(self.shuffled_programs))
