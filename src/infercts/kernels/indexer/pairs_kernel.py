# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Loads and stores a thread's piece of a vector that RoPE turns.

The two members of each pair are neighbours in a tile. In memory they are too if APART is 1, and
otherwise lie that many columns apart.
"""

import triton
import triton.language as tl

from infercts.kernels.indexer.page_kernel import value_offset
from infercts.kernels.pieces_kernel import even_column, load_run, split_pairs


@triton.jit
def load_piece(row, stride, first, PIECE: tl.constexpr, APART: tl.constexpr):
    if APART == 1:
        x = load_run(row, stride, first, PIECE)
    else:
        odd_row = row + APART * tl.cast(stride, tl.int64)
        even = load_run(row, stride, first // 2, PIECE // 2, APART=APART)
        x = tl.interleave(even, load_run(odd_row, stride, first // 2, PIECE // 2, APART=APART))
    return x


@triton.jit
def store_piece(row, stride, first, codes, mask, APART: tl.constexpr, TILE: tl.constexpr):
    """Bytes, from byte `first` on, of the entry that starts at `row`."""
    parts = (codes,) if APART == 1 else split_pairs(codes)
    index = first // len(parts) + tl.arange(0, codes.shape[1] // len(parts))
    for part in tl.static_range(len(parts)):
        byte = index if APART == 1 else even_column(index, APART) + part * APART
        tl.store(row + value_offset(0, byte, 0, TILE).to(tl.int64) * stride, parts[part], mask)
