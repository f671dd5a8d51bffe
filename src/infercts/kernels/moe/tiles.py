"""Tile sizes, by rule from the rows that an expert can expect and from the target."""

from dataclasses import dataclass
from typing import Literal

from infercts.kernels.device import triton_before
from infercts.kernels.moe.packing import STEP
from infercts.targets import Target

# How weights reach the matrix unit: as they are, as fp8, as FP4, or as FP4 turned into bf16.
Kind = Literal["plain", "fp8", "scaled", "unpacked"]
MOST_UNITS = 256
_SHORT_ROW = 1024
# Up to so many expected rows, a slot of these sizes holds most experts' rows.
_SLOTS = (10, 16, 0), (38, 32, 16), (72, 64, 16)


@dataclass(frozen=True)
class Tiles:
    units: int  # rows of an expert's matrix
    tokens: int
    extra: int  # further tokens, so that a slot's size need not be a power of two
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # for a thread, where fewer let more programs share a unit
    ahead: bool = False  # whether weights are fetched while the kernel before still runs

    @property
    def rows(self) -> int:
        return self.tokens + self.extra


def tiles_for(
    kind: Kind,
    expected: float,
    matrix_rows: int,
    columns: int,
    is_aligned: bool,
    target: Target | None,
) -> Tiles:
    """`expected` is an expert's even share of the pairs. It alone decides a slot's size.

    `matrix_rows` counts the rows of all the matrices that the step can reach.
    """
    depth = 64 if kind == "plain" else STEP
    if not is_aligned:  # each element then has an address of its own, which takes registers
        return Tiles(64, 16, 0, depth, 4, 2)
    slot = next((sizes for most, *sizes in _SLOTS if expected <= most), None)
    tokens, extra = slot or _SLOTS[-1][1:]
    if target is None or target.is_amd:
        return Tiles(64, tokens, extra, depth, 4, 2)
    if target.arch != "sm_90":
        if extra and (kind == "unpacked" or (kind == "fp8" and tokens == 64)):
            tokens, extra = 64, 0  # a second product would spill
        return Tiles(64, tokens, extra, depth, 4, 3 if extra else 4)

    if not extra:  # memory is the limit, so what counts is the bytes in flight
        if matrix_rows < 2 * 128 * target.compute_units:
            stages = (3, 5) if kind == "plain" else (4, 8)
            return Tiles(64, tokens, 0, STEP, 4, stages[columns > _SHORT_ROW], ahead=True)
        return Tiles(64 if kind == "plain" else 128, tokens, 0, STEP, 4, 3 + (kind == "unpacked"))
    if kind == "fp8" and tokens < 64:
        return Tiles(128, tokens, extra, depth, 8, 3, registers=128)
    if kind == "fp8" and not triton_before(3, 7):  # 128 units would spill
        return Tiles(64, tokens, extra, depth, 4, 3)
    if kind == "unpacked" and tokens < 64:
        return Tiles(128, tokens, extra, depth, 4, 3, registers=168)
    if slot or kind == "fp8":  # fp8 has two sets of sums, so its tiles stay small
        return Tiles(128, tokens, extra, depth, 4, 3)
    return Tiles(MOST_UNITS, 128, 0, depth, 8, 4)
