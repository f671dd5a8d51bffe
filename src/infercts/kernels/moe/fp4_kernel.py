# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""FP4 weights as bf16, for cards that cannot multiply them as they are.

Of each 128 columns, a lane loads 32 neighbours. Hopper's matrix unit takes other columns from
that lane, so the activations are put in the order that spares the weights any move.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import unpack_pairs

E4M3_HEADROOM = tl.constexpr(9)  # `unpacked` leaves e4m3 scales smaller by this power of two


@triton.jit
def source_column(place):
    """The column that has this place in the order of `unpacked`."""
    return place & -128 | (place & 6) << 4 | (place & 96) >> 2 | (place & 1) << 2 | place >> 3 & 3


@triton.jit
def scale_bytes(words, stride, group, BLOCK: tl.constexpr):
    """[rows, groups], from the one or two words that hold a row's scales for 128 columns."""
    word = tl.load(words)[:, None]
    if BLOCK == 16:
        word = tl.where(group[None, :] < 4, word, tl.load(words + stride)[:, None])
    return (word >> (group % 4 * 8)[None, :]).to(tl.uint8)


@triton.jit
def _power_of_two(EXPONENT: tl.constexpr):
    return tl.full([1, 1], 127 + EXPONENT << 7, tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _tiny(words, NIBBLE: tl.constexpr):
    """In the low end of a bf16, each e2m1 code means its value times 2^-126."""
    code = words >> 4 * NIBBLE
    return ((code & 7) << 6 | (code & 8) << 12).to(tl.bfloat16, bitcast=True)


@triton.jit
def raised_scales(codes, BLOCK: tl.constexpr):
    """As bf16 and 2^126 times as large, less E4M3_HEADROOM. No e8m0 scale may be above 1."""
    bits = codes.to(tl.uint16)
    if BLOCK == 16:  # in the low end of a bf16, e4m3 means its value times 2^-120
        scales = (bits << 4).to(tl.bfloat16, bitcast=True) * _power_of_two(120)
        return scales * _power_of_two(126 - E4M3_HEADROOM)
    return (bits + 126 << 7).to(tl.bfloat16, bitcast=True)


@triton.jit
def nibbles_of(words, scales, HOPPER: tl.constexpr):
    """The four values of each 16-bit word times its `raised_scales`, as [..., 2, 2]. Exact."""
    if HOPPER:
        first, second, third, fourth = unpack_pairs(words, scales, True)
    else:
        first, second = _tiny(words, 0) * scales, _tiny(words, 1) * scales
        third, fourth = _tiny(words, 2) * scales, _tiny(words, 3) * scales
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def unpacked(
    words, scale_words, stride, BLOCK: tl.constexpr, WARPS: tl.constexpr, HOPPER: tl.constexpr
):
    """[rows, 128] in bf16, from 32 words of 16 bits a row."""
    codes = scale_bytes(scale_words, stride, tl.arange(0, 32) // (BLOCK // 4), BLOCK)
    nibbles = nibbles_of(words, raised_scales(codes, BLOCK), HOPPER).to(tl.uint16, bitcast=True)
    ROWS: tl.constexpr = words.shape[0]
    by_lane = nibbles.reshape(ROWS // (16 * WARPS), 2, WARPS, 8, 4, 4, 2, 4)
    tile = by_lane.permute(0, 2, 1, 3, 5, 7, 4, 6).reshape(ROWS, 128)
    return tile.to(tl.bfloat16, bitcast=True)  # Triton 3.6 can fail on a dot of a bare reshape


@triton.jit
def loaded_rows(ROWS: tl.constexpr, WARPS: tl.constexpr):
    """Where `unpacked` puts each row. A warp loads runs of 8 rows, and multiplies runs of 16."""
    row = tl.arange(0, ROWS)
    run = row // 8
    return row % 8 + run // WARPS % 2 * 8 + run % WARPS * 16 + run // (2 * WARPS) * (16 * WARPS)
