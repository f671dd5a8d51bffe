"""Chooses the tiles of Hopper's product in blocks, and launches it."""

from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from infercts.kernels.arguments import ceil_div
from infercts.kernels.matmul.hopper_product_kernel import multiply_blocks
from infercts.protocol.matmul import Quantized

_STEP = 128
_STEP_OVERHEAD = 16  # in the time that a row of a step takes to load
_PREFETCHED_BYTES = 6 << 20  # of weights. More would hold up the loads of the kernel before.
_STREAMED_BYTES = 32 << 20  # from here on, loads in flight matter more than an early start


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    stages: int
    depth: int = 1  # instructions that a group has under way at once
    groups: int = 1  # of four warps

    @property
    def parts(self) -> int:
        return (self.rows + 63) // 64

    @property
    def slices(self) -> int:
        return self.parts * 64 // self.rows

    def count(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns)


# Up to 64 rows, two programs fit a compute unit, so the next kernel can start beside this one.
TILES = (
    Tile(256, 128, 3, groups=2),
    Tile(192, 128, 4, groups=3),
    Tile(128, 128, 5, groups=2),
    Tile(128, 64, 4, depth=2, groups=2),
    Tile(64, 64, 3, depth=2),
    Tile(64, 32, 4, depth=2),
    Tile(32, 64, 4),
    Tile(32, 32, 6),
    Tile(16, 32, 4),
    Tile(16, 16, 6),
)


def choose_tile(m: int, n: int, units: int) -> Tile:
    """A step lasts as long as its loads from L2, or its instructions, whichever is longer."""

    def cost(tile: Tile) -> int:
        step = max(tile.rows + tile.columns, tile.parts * tile.columns)
        return ceil_div(tile.count(m, n), units) * (step + _STEP_OVERHEAD)

    return min(TILES, key=cost)


def _operand(matrix: Quantized, rows: int, steps: int) -> tuple[Any, ...]:
    """As [steps, rows, 128], so that one copy brings several steps."""
    values = matrix.values.view(len(matrix.values), -1, _STEP).transpose(0, 1)
    layout = gl.NVMMASharedLayout(128, 8, rank=3)
    tiles = TensorDescriptor.from_tensor(values, [steps, rows, _STEP], layout)
    return tiles, values, values.stride(1), matrix.scales, *matrix.scales.stride()


def launch_blocks(a: Any, w: Any, bias: tuple[Any, ...], out: Tensor, units: int) -> None:
    (m, n), k = out.shape, a.shape[1]
    tile = choose_tile(m, n, units)
    steps, tiles = tile.depth * tile.slices, tile.count(m, n)
    layout = gl.NVMMASharedLayout(min(128, 2 * tile.columns), 16)
    out_tiles = (
        TensorDescriptor.from_tensor(out, [64, tile.columns], layout) if tile.slices == 1 else None
    )
    programs = units * (2 if tile.groups == 1 and n * k > _STREAMED_BYTES else 1)
    multiply_blocks[(min(tiles, programs),)](
        *_operand(a, min(tile.rows, 64), steps), *_operand(w, tile.columns, steps),
        out_tiles, out, out.stride(0), *bias, m, n, k // _STEP, tiles,
        k * (n * k <= _PREFETCHED_BYTES), T=Tile(*map(gl.constexpr, astuple(tile))),
        num_warps=4, maxnreg=168 if tile.groups == 2 else 128, launch_pdl=True,
    )  # fmt: skip
