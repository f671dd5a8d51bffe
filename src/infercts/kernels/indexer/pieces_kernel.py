# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Loads, stores and reduces vectors that are cut into one piece for each thread.

A tile has a row for each thread, and no load or store is wider than 16 bytes. Triton then leaves
every value with its thread, and moves none through shared memory.

The two members of each pair that RoPE turns are neighbours in a tile. In memory they are too if
APART is 1, and otherwise lie that many columns apart.
"""

import triton
import triton.language as tl

from infercts.kernels.indexer.page_kernel import value_offset


@triton.jit
def locate_threads(THREADS: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr):
    """Each thread's vector, and the first element of its piece."""
    LANES: tl.constexpr = SIZE // PIECE
    thread = tl.arange(0, THREADS)[:, None]
    return tl.program_id(0).to(tl.int64) * (
        THREADS // LANES
    ) + thread // LANES, thread % LANES * PIECE


@triton.jit
def _even_column(pair, APART: tl.constexpr):
    return pair // APART * (2 * APART) + pair % APART


@triton.jit
def load_run(
    row, stride, first, COUNT: tl.constexpr, end=None, other=None, APART: tl.constexpr = None
):
    """COUNT elements in fp32. With `end`, those outside 0 to `end` are `other`.

    With APART, only the even members of pairs are counted and loaded.
    """
    if COUNT * row.dtype.element_ty.primitive_bitwidth > 128:
        low = load_run(row, stride, first, COUNT // 2, end, other, APART)
        high = load_run(row, stride, first + COUNT // 2, COUNT // 2, end, other, APART)
        x = tl.join(low, high).permute(0, 2, 1).reshape(first.shape[0], COUNT)
    else:
        index = first + tl.arange(0, COUNT)
        column = index if APART is None else _even_column(index, APART)
        mask = None if end is None else (index >= 0) & (index < end)
        x = tl.load(row + column.to(tl.int64) * stride, mask, other)
        if x.dtype == tl.bfloat16:  # one instruction, where Triton's conversion takes up to two
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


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
def split_pairs(x):
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def store_piece(row, stride, first, codes, mask, APART: tl.constexpr, TILE: tl.constexpr):
    """Bytes, from byte `first` on, of the entry that starts at `row`."""
    parts = (codes,) if APART == 1 else split_pairs(codes)
    index = first // len(parts) + tl.arange(0, codes.shape[1] // len(parts))
    for part in tl.static_range(len(parts)):
        byte = index if APART == 1 else _even_column(index, APART) + part * APART
        tl.store(row + value_offset(0, byte, 0, TILE).to(tl.int64) * stride, parts[part], mask)


@triton.jit
def total(x, SIZE: tl.constexpr):
    """For each thread, the sum of the SIZE elements that its piece is among."""
    lanes = tl.sum(x, 1).reshape(x.numel // SIZE, SIZE // x.shape[1])
    return tl.sum(lanes, 1, keep_dims=True).broadcast_to(lanes.shape).reshape(x.shape[0], 1)


@triton.jit
def maximum(x, SIZE: tl.constexpr):
    """Likewise, the largest."""
    lanes = tl.max(x, 1).reshape(x.numel // SIZE, SIZE // x.shape[1])
    return tl.max(lanes, 1, keep_dims=True).broadcast_to(lanes.shape).reshape(x.shape[0], 1)
