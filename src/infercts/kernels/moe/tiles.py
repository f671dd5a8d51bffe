"""Chooses the kernels and their tiles, by rules on a step's sizes and on the target."""

from dataclasses import dataclass
from typing import Literal

from infercts.kernels import hopper
from infercts.kernels.device import triton_before
from infercts.kernels.moe.packing import STEP
from infercts.targets import Target

# How weights reach the matrix unit: as they are, as fp8, as FP4, or as FP4 turned into bf16.
Kind = Literal["plain", "fp8", "scaled", "unpacked"]
MOST_UNITS = 256
VECTOR_COLUMNS = {"plain": 8, "fp8": 16, "unpacked": 32}  # weights in 16 bytes


@dataclass(frozen=True)
class Sizes:
    kind: Kind
    tokens: int
    experts: int  # on this card
    hidden: int
    width: int
    expected: float  # an expert's even share of the pairs
    is_aligned: bool  # whether the rows that `multiply` reads are whole vectors
    x_is_aligned: bool


@dataclass(frozen=True)
class VectorTiles:
    rows: int
    warps: int


@dataclass(frozen=True)
class Tiles:
    units: int  # rows of an expert's matrix
    tokens: int
    extra: int  # further tokens, so that a slot's size need not be a power of two
    depth: int
    warps: int
    stages: int

    @property
    def rows(self) -> int:
        return self.tokens + self.extra


@dataclass(frozen=True)
class HopperTiles:
    units: int
    widths: tuple[int, ...]  # in tokens. The last is a slot's size, and no power of two.
    depth: int
    stages: int
    fetcher_registers: int
    programs: int
    short_row: int  # up to this depth, a program takes neighbouring tiles

    @property
    def rows(self) -> int:
        return self.widths[-1]


# With fewer expected rows, `multiply` is as fast as `multiply_in_turn`, and needs a launch less.
_LEAST_EXPECTED = {"plain": 10, "fp8": 0.75, "unpacked": 3}
# Up to so many expected rows, a slot of these sizes holds most experts' rows.
_SLOTS = (10, 16, 0), (38, 32, 16), (float("inf"), 64, 16)
# Likewise with widths, stages and the fetcher's registers. Each width makes the build longer.
_HOPPER_SLOTS: dict[Kind, list[tuple[float, tuple[int, ...], int, int]]] = {
    "plain": [(80, (16, 32, 64, 96), 7, 72), (float("inf"), (128, 256, 288), 4, 88)],
    "fp8": [(80, (16, 32, 64, 96), 7, 72), (float("inf"), (64, 128, 144), 5, 72)],
    "unpacked": [(76, (16, 32, 48, 80), 5, 72), (float("inf"), (64, 128, 144), 4, 56)],
}


def vector_tiles(sizes: Sizes, target: Target | None) -> tuple[VectorTiles, VectorTiles] | None:
    """For gate and up, and for down. None unless few experts would be read twice."""
    is_sparse = sizes.tokens == 1 or (sizes.expected <= 1 / 4 and sizes.tokens <= 16)
    is_regular = sizes.is_aligned and sizes.x_is_aligned
    if not (is_sparse and is_regular) or sizes.hidden % 32 or sizes.width % 32:
        return None
    if sizes.kind == "unpacked" and target is not None and not target.is_amd:
        return VectorTiles(8, 1), VectorTiles(8, 4)  # its use of the matrix unit is NVIDIA's
    if sizes.kind in ("plain", "fp8"):
        return (VectorTiles(2 if sizes.kind == "plain" else 8, 4),) * 2
    return None


def tiles_for(sizes: Sizes, target: Target | None) -> Tiles | HopperTiles:
    """Both products take the same."""
    kind, expected = sizes.kind, sizes.expected
    depth = 64 if kind == "plain" else STEP
    if not sizes.is_aligned:  # each element then has an address of its own, which takes registers
        return Tiles(64, 16, 0, depth, 4, 2)
    tokens, extra = next(slot for most, *slot in _SLOTS if expected <= most)
    if target is None or target.is_amd:
        return Tiles(64, tokens, extra, depth, 4, 2)
    if target.arch == "sm_90":
        if own := _hopper_tiles(sizes, depth, target.compute_units):
            return own
        if not extra:  # memory is the limit, so what counts is the bytes in flight
            return Tiles(
                64 if kind == "plain" else 128, tokens, 0, STEP, 4, 3 + (kind == "unpacked")
            )
    elif extra and (kind == "unpacked" or (kind == "fp8" and tokens == 64)):
        tokens, extra = 64, 0  # a second product would spill
    return Tiles(64, tokens, extra, depth, 4, 3 if extra else 4)


def _hopper_tiles(sizes: Sizes, depth: int, programs: int) -> HopperTiles | None:
    if not hopper.runs_gluon() or sizes.kind not in _HOPPER_SLOTS:
        return None
    small, large = _HOPPER_SLOTS[sizes.kind]
    is_small = sizes.expected <= small[0]
    would_spill = sizes.kind != "plain" and not triton_before(3, 7)
    _, widths, stages, registers = small if is_small or would_spill else large
    units = MOST_UNITS if sizes.kind == "unpacked" else 128
    slots = sizes.experts * max(min(sizes.expected, 1), sizes.expected / widths[-1])
    fills_card = slots * 2 * sizes.width / units >= programs / 2
    is_few = sizes.expected < _LEAST_EXPECTED[sizes.kind]
    if is_few or not fills_card or sizes.hidden % 16 or sizes.width % 16:
        return None
    short_row = 1024 * is_small  # an expert's slots share weights only side by side
    return HopperTiles(units, widths, depth, stages, registers, programs, short_row)
