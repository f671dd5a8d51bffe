# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""Loads a tile of keys in any format, once for both products.

A tile's width is a power of two, and a key's is not. So a key is a tuple of pieces, which begin at
the columns in EDGES. Masked keys are 0, never NaN.
"""

import triton
import triton.language as tl

from infercts.kernels.matmul.formats_kernel import from_e8m0


@triton.jit
def opaque(tile):
    """The tile itself, behind a branch that LLVM removes and Triton's layout passes cannot cross.

    Without it, Triton dequantises a key again for each product, and gives every warp the whole of
    a product that feeds another.
    """
    if tl.program_id(0) < 0:
        tile += tile
    return tile


@triton.jit
def divide(numbers, reciprocal, shift):
    """By a size that `tiles.divisor` has prepared. The numbers must not be negative."""
    doubled = tl.cast(numbers, tl.uint32) << 1
    return (tl.umulhi(doubled, tl.cast(reciprocal, tl.uint32)) >> tl.cast(shift, tl.uint32)).to(
        tl.int32
    )


@triton.jit
def _columns(rows, mask, FIRST: tl.constexpr, END: tl.constexpr, stride=1):
    offs = tl.arange(FIRST, END).to(tl.int64) * stride
    return tl.load(rows[:, None] + offs[None, :], mask=mask[:, None], other=0.0)


@triton.jit
def load_pieces(rows, mask, stride, dtype: tl.constexpr, EDGES: tl.constexpr):
    """Of queries, or of plain keys."""
    pieces = ()
    for i in tl.static_range(len(EDGES) - 1):
        piece = _columns(rows, mask, EDGES[i], EDGES[i + 1], stride)
        if piece.dtype != dtype:
            piece = opaque(piece.to(tl.float32).to(dtype))  # the way through fp16 is slower
        pieces += (piece,)
    return pieces


@triton.jit
def _as(pointers, dtype: tl.constexpr):
    return pointers.to(tl.pointer_type(dtype))


@triton.jit
def place_keys(page, entry, entries, stride_entry, stride_column, FORMAT: tl.constexpr):
    """Where each key begins; and where its scales do, or a plain key's stride."""
    if FORMAT == "v4":
        places = page + entry * 576, _as(page + entries * 576 + entry * 8, tl.uint32)
    elif FORMAT == "v32":
        places = page + entry * 656, _as(page + entry * 656 + 512, tl.float32)
    else:
        places = page + entry.to(tl.int64) * stride_entry, stride_column
    return places


@triton.jit
def _load_v32(rows, scales, mask, EDGES: tl.constexpr):
    """A piece is one group, or the rotary columns."""
    pieces = ()
    for i in tl.static_range(4):
        codes = _columns(_as(rows, tl.float8e4nv), mask, EDGES[i], EDGES[i + 1])
        scale = tl.load(scales + i, mask=mask, other=0.0)
        pieces += (opaque((codes.to(tl.float32) * scale[:, None]).to(tl.bfloat16)),)
    return pieces + (_columns(_as(rows + 528, tl.bfloat16), mask, 0, 64),)


@triton.jit
def _load_v4(rows, words, mask, EDGES: tl.constexpr):
    """A piece's scales lie in one 32-bit word."""
    pieces = ()
    for i in tl.static_range(len(EDGES) - 2):
        codes = _columns(_as(rows, tl.float8e4nv), mask, EDGES[i], EDGES[i + 1])
        word = tl.load(words + EDGES[i] // 256, mask=mask, other=0)
        byte = tl.arange(EDGES[i], EDGES[i + 1]) // 64 % 4
        exponent = (word[:, None] >> (8 * byte).to(tl.uint32)[None, :]) & 0xFF
        scale = from_e8m0(exponent)  # 2^-127 becomes 0
        pieces += (opaque((codes.to(tl.float32) * scale).to(tl.bfloat16)),)
    return pieces + (_columns(_as(rows + 448, tl.bfloat16), mask, 0, 64),)


@triton.jit
def load_keys(places, mask, dtype: tl.constexpr, FORMAT: tl.constexpr, EDGES: tl.constexpr):
    if FORMAT == "v4":
        keys = _load_v4(places[0], places[1], mask, EDGES)
    elif FORMAT == "v32":
        keys = _load_v32(places[0], places[1], mask, EDGES)
    else:
        keys = load_pieces(places[0], mask, places[1], dtype, EDGES)
    return keys
