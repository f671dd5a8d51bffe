"""Tile sizes, by rule from the shapes and the target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.kernels.device import active_target
from infercts.targets import Target

SET_UP_TILES = 2  # what a dense task costs besides its keys
FEWEST_ROWS, _MOST_ROWS = 16, 64
_ROOMY_BYTES, _USUAL_BYTES = 226 * 1024, 96 * 1024  # of shared memory


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs
    keys: int
    edges: tuple[int, ...]  # the columns at which a key is cut into pieces
    warps: int
    stages: int

    def arguments(self) -> dict[str, object]:
        sizes = {"ROWS": self.rows, "KEYS": self.keys, "EDGES": self.edges}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


def tiles_for(is_wide: bool, format: str, q: Tensor, cache: Tensor, target: Target | None) -> Tiles:
    """Only Hopper has wide blocks, for its own loop. With no target, the tiles fit any.

    Pieces of 128 columns spread a thread over few keys, so it needs few addresses. On NVIDIA cards
    Triton divides the stages between the slots and the keys: 3 load one tile ahead, and 5 two.
    """
    edges = (0, 128, 256, 384, *((448, 512) if format == "v4" else sorted({512, q.shape[2]})))
    if target is None or target.shared_memory_bytes < _USUAL_BYTES:
        return Tiles(FEWEST_ROWS, 32 if target and target.is_amd else 16, edges, 4, 1)
    if target.is_amd:
        return Tiles(FEWEST_ROWS, 32, edges, 4, 2)
    if target.arch != "sm_90" or target.shared_memory_bytes < _ROOMY_BYTES:
        return Tiles(FEWEST_ROWS, 32, edges, 8, 5)
    if not (is_wide and is_aligned(q) and is_aligned(cache)):
        return Tiles(FEWEST_ROWS, 64, edges, 8, 5)
    return Tiles(_MOST_ROWS, 64, edges, 4, 1)  # with 4 warps the twins add in the same order


def is_aligned(tensor: Tensor) -> bool:
    """Whether each row can be read 16 bytes at a time. A packed page has a layout of its own."""
    strides = tensor.stride()[: 1 if tensor.dtype == torch.uint8 else -1]
    offsets = tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides)
    return tensor.stride(-1) == 1 and all(offset % 16 == 0 for offset in offsets)


def merge_tile(rows: int, most_parts: int) -> tuple[int, int, int]:
    """The heads, parts and columns that a program merges at a time, for so many (token, head).

    A program mostly waits for memory, so there are as many as a card holds at once. The
    interpreter pays for every program.
    """
    if active_target() is None:
        return 16, 4, 256
    if rows > 1024 or (rows > 128 and most_parts <= 4):
        return 4, 4, 512
    if rows > 128:
        return 1, (8 if rows > 512 else 16), 512
    return (1, 16, 256) if most_parts <= 16 else (1, 128, 32)


def divisor(size: int) -> tuple[int, int, int]:
    """The size, and the multiplier and shift that divide a 31-bit number by it exactly."""
    shift = (size - 1).bit_length()
    return size, -(-(1 << 31 + shift) // size), shift
