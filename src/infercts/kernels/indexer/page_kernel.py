# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Where an entry's bytes lie in a page. TILE is None in natural order.

The preshuffled order is that in which a wave of 64 lanes loads the operands of CDNA4's FP4
instruction: TILE entries side by side, and the other 64 / TILE lanes further along the head.
An fp8 head's values lie like those of an MXFP4 head of twice its size.
"""

import triton
import triton.language as tl


@triton.jit
def value_offset(entry, byte, SIZE: tl.constexpr, TILE: tl.constexpr):
    if TILE is None:
        offset = entry * (SIZE // 2) + byte
    else:
        tile_start = entry // TILE * (TILE * SIZE // 2)
        offset = tile_start + entry % TILE * 16 + (byte // 16 * (16 * TILE) + byte % 16)
    return offset


@triton.jit
def scale_offset(entry, group, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    GROUPS: tl.constexpr = SIZE // 32
    if TILE is None:
        offset = entry * GROUPS + group
    else:
        LANES: tl.constexpr = 64 // TILE
        RUN: tl.constexpr = GROUPS // LANES
        tile_start = entry // TILE * (TILE * GROUPS)
        offset = tile_start + entry % TILE * RUN + (group % LANES * (TILE * RUN) + group // LANES)
    return ENTRIES * SIZE // 2 + offset
