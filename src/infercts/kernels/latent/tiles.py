"""Tile sizes, by rule from the shapes and the target."""

from dataclasses import dataclass

from torch import Tensor

from infercts.kernels.device import active_target
from infercts.targets import Target

SET_UP_TILES = 2  # what a dense task costs besides its keys


@dataclass(frozen=True)
class Tiles:
    rows: int  # (token, head) pairs
    keys: int
    edges: tuple[int, ...]  # the columns at which a key is cut into pieces
    warps: int
    stages: int
    turned: bool = False
    apart: bool = False
    programs_per_unit: int = 1  # that a compute unit holds at once

    def arguments(self) -> dict[str, object]:
        return {
            "ROWS": self.rows,
            "KEYS": self.keys,
            "EDGES": self.edges,
            "TURNED": self.turned,
            "APART": self.apart,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def divisor(size: int) -> tuple[int, int, int]:
    """The size, and the multiplier and shift that divide a 31-bit number by it exactly."""
    shift = (size - 1).bit_length()
    return size, -(-(1 << 31 + shift) // size), shift


def tiles_for(rows: int, format: str, q: Tensor, cache: Tensor, target: Target | None) -> Tiles:
    """`rows` is the most (token, head) pairs that share their keys."""
    edges = (0, 128, 256, 384, *((448, 512) if format == "v4" else sorted({512, q.shape[2]})))
    if target is None or target.arch != "sm_90":
        return Tiles(16, 32, edges, 4, 1)
    if rows <= 16:
        return Tiles(16, 64, edges, 8, 5)
    return Tiles(64, 64, edges, 8, 3 if cache.element_size() == 2 else 5, apart=True)


def merge_tile(rows: int, most_parts: int) -> tuple[int, int, int]:
    """The heads, parts and columns that a program merges at a time, for so many (token, head)."""
    if most_parts <= 16 or rows >= 2048:
        return (4, 4, 512) if rows >= 512 or active_target() is None else (1, 16, 256)
    return (1, 32, 128) if rows > 128 else (1, 128, 32)
