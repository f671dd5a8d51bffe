# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Turns a source layer's candidate blocks into what its consumers read: lists, or marks."""

import triton
import triton.language as tl

from infercts.kernels.barrier import memory_barrier


@triton.jit
def _load_candidates(candidates, row_stride, stride, row, live, end, POOL, BLOCK):
    """Each row's block ids, and which of them hold an entry that it sees."""
    place = tl.arange(0, POOL)[None, :]
    block = tl.load(candidates + row * row_stride + place * stride, live, other=-1)
    return block, (block >= 0) & (block < tl.cdiv(end, BLOCK))


@triton.jit(do_not_specialize=["table_row", "rows"])
def list_candidates(
    candidates, candidates_row, candidates_column, ends, ends_row, requests,
    table, table_row, table_column, starts, slots, columns, rows,
    POOL: tl.constexpr, BLOCK: tl.constexpr, ENTRIES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """In rising order, so that only the last block can be partly visible."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    live = row < rows
    end = tl.load(ends + row * ends_row, live, other=0)
    block, valid = _load_candidates(
        candidates, candidates_row, candidates_column, row, live, end, POOL, BLOCK
    )
    visible = tl.where(valid, tl.minimum(end - block * BLOCK, BLOCK), 0)
    tl.store(columns + row, tl.sum(visible, 1, keep_dims=True), live)

    start = tl.where(valid, block * BLOCK, end)
    if POOL > 1:
        start = tl.sort(start, 1)
    request = tl.load(requests + row, live, other=0).to(tl.int64)
    pages = table + request * table_row + start // ENTRIES * table_column
    page = tl.load(pages, start < end, other=0)
    place = row * POOL + tl.arange(0, POOL)[None, :]
    tl.store(starts + place, start, live)
    tl.store(slots + place, tl.where(start < end, page * ENTRIES + start % ENTRIES, 0), live)


@triton.jit(do_not_specialize=["marks_row", "rows"])
def mark_candidates(
    candidates, candidates_row, candidates_column, ends, ends_row, marks, marks_row, rows,
    POOL: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, SWEEP: tl.constexpr,
    CDNA: tl.constexpr,
):  # fmt: skip
    """1 for each row's candidate blocks, and 0 for its other visible ones."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    live = row < rows
    end = tl.load(ends + row * ends_row, live, other=0)
    marks += row * marks_row
    for first in range(0, tl.cdiv(tl.max(end), BLOCK), SWEEP):
        swept = first + tl.arange(0, SWEEP)[None, :]
        tl.store(marks + swept, 0.0, swept * BLOCK < end)
    memory_barrier(CDNA)
    block, valid = _load_candidates(
        candidates, candidates_row, candidates_column, row, live, end, POOL, BLOCK
    )
    tl.store(marks + block, 1.0, valid)
