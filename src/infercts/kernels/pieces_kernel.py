# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Loads and reduces vectors that are cut into one piece for each thread.

A tile has a row for each thread, and no load or store is wider than 16 bytes. Triton then leaves
every value with its thread, and moves none through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def locate_threads(THREADS: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr):
    """Each thread's vector, and the first element of its piece."""
    LANES: tl.constexpr = SIZE // PIECE
    thread = tl.arange(0, THREADS)[:, None]
    return tl.program_id(0).to(tl.int64) * (
        THREADS // LANES
    ) + thread // LANES, thread % LANES * PIECE


@triton.jit
def even_column(pair, APART: tl.constexpr):
    return pair // APART * (2 * APART) + pair % APART


@triton.jit
def load_run(
    row, stride, first, COUNT: tl.constexpr, end=None, other=None, APART: tl.constexpr = None
):
    """COUNT elements in fp32. With `end`, those outside 0 to `end` are `other`.

    With APART, only the even members of pairs that lie so far apart are counted and loaded.
    """
    if COUNT * row.dtype.element_ty.primitive_bitwidth > 128:
        low = load_run(row, stride, first, COUNT // 2, end, other, APART)
        high = load_run(row, stride, first + COUNT // 2, COUNT // 2, end, other, APART)
        x = tl.join(low, high).permute(0, 2, 1).reshape(first.shape[0], COUNT)
    else:
        index = first + tl.arange(0, COUNT)
        column = index if APART is None else even_column(index, APART)
        mask = None if end is None else (index >= 0) & (index < end)
        x = tl.load(row + column.to(tl.int64) * stride, mask, other)
        if x.dtype == tl.bfloat16:  # one instruction, where Triton's conversion takes up to two
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def split_pairs(x):
    return x.reshape(x.shape[:-1] + [x.shape[-1] // 2, 2]).split()  # noqa: RUF005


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
