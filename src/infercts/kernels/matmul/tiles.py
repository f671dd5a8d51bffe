"""Chooses the product's tiles by rules on its shape, its formats and the card."""

from dataclasses import dataclass, replace

from infercts.kernels.arguments import ceil_div
from infercts.protocol.matmul import FORMATS

FEW_ROWS = 16
# Triton has block-scaled instructions for these scales. For sm_121 it has them only after 3.6.
_NATIVE_SCALES = {"sm_120": ("e8m0", "e4m3"), "gfx950": ("e8m0",)}


@dataclass(frozen=True)
class Card:
    arch: str
    units: int
    shared_bytes: int


@dataclass(frozen=True)
class Tiling:
    rows: int  # of the left operand, which is a unless `swapped`
    columns: int
    step: int = 128  # along K
    warps: int = 4
    stages: int = 3
    slices: int = 1  # steps that are taken side by side, each by warps of its own
    swapped: bool = False
    native: bool = False  # whether the matrix unit applies the scales
    described: bool = False  # whether tiles are loaded by tensor descriptors
    prefetch: int = 0  # bytes of each row of weights, before the kernel ahead has ended


def _bits(format: str | None) -> int:
    return 8 // FORMATS[format].per_byte if format else 16


def choose_tiling(
    m: int, n: int, batch: int, a_format: str | None, w_format: str | None, card: Card
) -> Tiling:
    """A format of None is a 16-bit type."""
    scale = FORMATS[a_format].scale if a_format else None
    native, is_hopper = scale in _NATIVE_SCALES.get(card.arch, ()), card.arch == "sm_90"
    step = 128 if native or scale == "fp32" else 64
    if m <= FEW_ROWS and native:
        tiling = Tiling(32, 32, 256, stages=4, swapped=True, native=True)
    elif m <= FEW_ROWS:
        # Narrow tiles spread the weights over the card, and warps share K with no second launch.
        tiling = Tiling(16, FEW_ROWS, stages=4, slices=4, swapped=True, prefetch=2048)
        if is_hopper and scale == "fp32" and m <= FEW_ROWS // 2:  # it converts each to fp16
            tiling = replace(tiling, columns=FEW_ROWS // 2, stages=5, prefetch=0)
    elif batch * ceil_div(m, 64) * ceil_div(n, 128) < card.units:
        tiling = Tiling(64, 32, stages=8, native=native, described=is_hopper)
    elif scale == "fp32":  # each step's sum needs registers of its own
        tiling = Tiling(64, 128, warps=4 if is_hopper else 8, described=is_hopper)
    else:
        tiling = Tiling(128, 128, step, warps=8, stages=4, native=native, described=is_hopper)
    left, right = (w_format, a_format) if tiling.swapped else (a_format, w_format)
    bits = tiling.rows * _bits(left) + tiling.columns * _bits(right)
    stage_bytes = tiling.slices * tiling.step * bits // 8
    # The rest of the shared memory is for scales, unpacked tiles and a second program.
    most = 2 if card.arch.startswith("gfx") else max(2, card.shared_bytes * 2 // 3 // stage_bytes)
    return replace(tiling, stages=min(tiling.stages, most))
