"""Memory at the edge of a mapping, where a stray access faults even if its value is dropped.

Neither a GPU nor a dead process says which address was at fault. So the margin beyond each edge
starts out accessible, and margins are unmapped one at a time.
"""

import ctypes
import mmap
import weakref
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint64
from functools import cache
from typing import Any, Literal

import psutil
import torch

from infercts.harness.cases.booking import NoRoom

Side = Literal["end", "start"]
SIDES: tuple[Side, ...] = "end", "start"
_MARGIN_BYTES = 2**21
_NO_ACCESS = 0  # PROT_NONE
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3  # the same in CUDA and HIP
_NONE = c_uint64()


class Edge:
    """`size` bytes, whose one side touches the margin."""

    def __init__(self, size: int, device: torch.device, side: Side) -> None:
        self.side, self.is_open = side, True
        self._mapping = (_HostMapping if device.type == "cpu" else _CardMapping)(size, side)
        self.bytes = self._mapping.tensor()

    def unmap_margin(self) -> None:
        self._mapping.unmap_margin()
        self.is_open = False


class _Mapping:
    """Whole pages for the bytes, and the margin before or after them. Places are offsets."""

    def __init__(self, size: int, side: Side, page: int) -> None:
        self._size = size
        self._body, self._margin = (-(-n // page) * page for n in (size, _MARGIN_BYTES))
        self.length = self._body + self._margin
        if side == "end":
            self._body_at, self._margin_at, self._first = 0, self._body, self._body - size
        else:
            self._body_at, self._margin_at, self._first = self._margin, 0, self._margin


class _HostMapping(_Mapping):
    def __init__(self, size: int, side: Side) -> None:
        super().__init__(size, side, mmap.PAGESIZE)
        self._pool = mmap.mmap(-1, self.length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(self._pool, dtype=torch.uint8, count=self._size, offset=self._first)

    def unmap_margin(self) -> None:
        margin = ctypes.c_void_p(self.tensor().data_ptr() - self._first + self._margin_at)
        if ctypes.CDLL(None, use_errno=True).mprotect(margin, c_size_t(self._margin), _NO_ACCESS):
            raise NoRoom(f"this machine cannot unmap memory: mprotect gave {ctypes.get_errno()}")


@cache
def _driver() -> tuple[ctypes.CDLL, str]:
    """The library, and the prefix of its functions."""
    if not torch.version.hip:
        return ctypes.CDLL("libcuda.so.1"), "cu"
    loaded = (region.path for region in psutil.Process().memory_maps())  # torch brings its own
    return ctypes.CDLL(next(path for path in loaded if "libamdhip64" in path)), "hip"


def _call(name: str, *arguments: Any) -> None:
    library, prefix = _driver()
    if status := getattr(library, prefix + name)(*arguments):
        raise NoRoom(f"the driver cannot map memory: {prefix}{name} gave the error {status}")


class _Exported:
    """What a tensor keeps alive for as long as it uses the memory."""

    def __init__(self, address: int, size: int) -> None:
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = layout


class _CardMapping(_Mapping):
    def __init__(self, size: int, side: Side) -> None:
        torch.cuda.synchronize()  # which also makes the card's context current
        self._device, page, address = torch.cuda.current_device(), c_size_t(), c_uint64()
        self._kind = (c_int * 8)(_PINNED, 0, _ON_DEVICE, self._device)  # CUmemAllocationProp
        _call("MemGetAllocationGranularity", byref(page), self._kind, 0)
        super().__init__(size, side, page.value)
        _call("MemAddressReserve", byref(address), c_size_t(self.length), _NONE, _NONE, _NONE)
        self._address = address.value
        self._parts: dict[int, tuple[c_size_t, c_uint64]] = {}  # by offset: its size and handle
        self.is_used = False
        _card_mappings.append(self)
        self._map(self._body_at, self._body)
        self._map(self._margin_at, self._margin)

    def _map(self, offset: int, length: int) -> None:
        start, size, handle = c_uint64(self._address + offset), c_size_t(length), c_uint64()
        _call("MemCreate", byref(handle), size, self._kind, _NONE)
        _call("MemMap", start, size, _NONE, handle, _NONE)
        self._parts[offset] = size, handle
        access = (c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE)  # CUmemAccessDesc
        _call("MemSetAccess", start, size, access, c_size_t(1))

    def _unmap(self, offset: int) -> None:
        size, handle = self._parts.pop(offset)
        _call("MemUnmap", c_uint64(self._address + offset), size)
        _call("MemRelease", handle)

    def tensor(self) -> torch.Tensor:
        exported, self.is_used = _Exported(self._address + self._first, self._size), True
        # Only marked here: the collector may run during a graph's capture, which a wait spoils.
        weakref.finalize(exported, setattr, self, "is_used", False)
        return torch.as_tensor(exported, device=torch.device("cuda", self._device))

    def unmap_margin(self) -> None:
        torch.cuda.synchronize()
        self._unmap(self._margin_at)

    def free(self) -> None:
        torch.cuda.synchronize()
        for offset in list(self._parts):
            self._unmap(offset)
        _call("MemAddressFree", c_uint64(self._address), c_size_t(self.length))


_card_mappings: list[_CardMapping] = []


def mapped_bytes() -> int:
    """On the card. torch's allocator knows nothing of them."""
    return sum(mapping.length for mapping in _card_mappings)


def free_unused() -> None:
    for mapping in [mapping for mapping in _card_mappings if not mapping.is_used]:
        _card_mappings.remove(mapping)
        with suppress(RuntimeError):  # after a fault, the process ends anyway
            mapping.free()
