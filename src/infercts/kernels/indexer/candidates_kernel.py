# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Turns a source layer's candidate blocks into what its consumers read: lists, or marks."""

import triton
import triton.language as tl

from infercts.kernels.barrier import memory_barrier

# The sort takes seconds to build, so one build serves each size of pool.
_UNSPECIALISED = "candidates", "candidates_row", "ends", "ends_row", "rows", "block_size"


@triton.jit
def _load_candidates(candidates, row_stride, stride, row, live, end, POOL, block_size):
    """Each row's block ids, and which of them hold an entry that it sees."""
    place = tl.arange(0, POOL)[None, :]
    block = tl.load(candidates + row * row_stride + place * stride, live, other=-1)
    return block, (block >= 0) & (block < tl.cdiv(end, block_size))


@triton.jit(
    do_not_specialize=[*_UNSPECIALISED, "requests", "table", "table_row", "columns", "entries"]
)
def list_candidates(
    candidates, candidates_row, candidates_column, ends, ends_row, requests,
    table, table_row, table_column, starts, slots, columns, rows, block_size, entries,
    POOL: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """In rising order, so that only the last block can be partly visible."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    live = row < rows
    end = tl.load(ends + row * ends_row, live, other=0)
    block, valid = _load_candidates(
        candidates, candidates_row, candidates_column, row, live, end, POOL, block_size
    )
    visible = tl.where(valid, tl.minimum(end - block * block_size, block_size), 0)
    tl.store(columns + row, tl.sum(visible, 1, keep_dims=True), live)

    start = tl.where(valid, block * block_size, end)
    if POOL > 1:
        start = tl.sort(start, 1)
    request = tl.load(requests + row, live, other=0).to(tl.int64)
    pages = table + request * table_row + start // entries * table_column
    page = tl.load(pages, start < end, other=0)
    place = row * POOL + tl.arange(0, POOL)[None, :]
    tl.store(starts + place, start, live)
    tl.store(slots + place, tl.where(start < end, page * entries + start % entries, 0), live)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "marks", "marks_row"])
def mark_candidates(
    candidates, candidates_row, candidates_column, ends, ends_row, marks, marks_row, rows,
    block_size, POOL: tl.constexpr, ROWS: tl.constexpr, SWEEP: tl.constexpr, CDNA: tl.constexpr,
):  # fmt: skip
    """1 for each row's candidate blocks, and 0 for its other visible ones."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    live = row < rows
    end = tl.load(ends + row * ends_row, live, other=0)
    marks += row * marks_row
    for first in range(0, tl.cdiv(tl.max(end), block_size), SWEEP):
        swept = first + tl.arange(0, SWEEP)[None, :]
        tl.store(marks + swept, 0.0, swept * block_size < end)
    memory_barrier(CDNA)
    block, valid = _load_candidates(
        candidates, candidates_row, candidates_column, row, live, end, POOL, block_size
    )
    tl.store(marks + block, 1.0, valid)
