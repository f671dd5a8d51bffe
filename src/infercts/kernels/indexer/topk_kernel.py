# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Exact top-k for rows of any length, with no scratch memory and no barrier between programs.

A tile of scores fits in registers, where the k-th best is found by bisection. A longer row is
dealt into as many piles as a tile has places. Its k best scores lie in the k piles with the best
maxima, however ties are broken. Those piles are dealt again into a tile of smaller ones, until each
pile is one score.
"""

import triton
import triton.language as tl


@triton.jit
def _pile_maxima(scores, stride, pile, step, length, LOADS: tl.constexpr):
    """The best of the columns pile, pile + step, ... below each row's length."""
    best = tl.full(pile.shape, -float("inf"), tl.float32)
    for first in range(0, tl.cdiv(tl.max(length), step), LOADS):
        for load in tl.static_range(LOADS):
            skipped = step.to(tl.int64) * (first + load)
            inside = pile < tl.maximum(length - skipped, 0).to(tl.int32)
            further = scores + skipped * stride + pile.to(tl.int64) * stride
            best = tl.maximum(best, tl.load(further, inside, other=-float("inf")))
    return best


@triton.jit
def _ordered(score, valid):
    """Unsigned keys in the scores' order. Only an invalid place has 0."""
    bits = score.to(tl.int32, bitcast=True)
    key = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)
    return tl.where(valid, tl.maximum(key, 1), 0)


@triton.jit
def _running_count(marks, LANES: tl.constexpr):
    """Inclusive sums in some order: down each lane's own marks first, as that needs no exchange."""
    own = marks.reshape(marks.shape[0], marks.shape[1] // LANES, LANES)
    totals = tl.sum(own, 1)
    before = tl.cumsum(totals, 1) - totals
    return (before[:, None, :] + tl.cumsum(own, 1)).reshape(marks.shape)


@triton.jit
def _rank_best(key, k, LANES: tl.constexpr):
    """A place below k for each of a row's k best keys, a later one for the rest; and how many."""
    reached = tl.sum((key > 0).to(tl.int32), 1, keep_dims=True)
    threshold = tl.zeros(reached.shape, tl.uint32)
    bit = tl.full([], 2**31, tl.uint32)
    while (bit > 0) & (tl.max(reached) > k):
        count = tl.sum((key >= (threshold | bit)).to(tl.int32), 1, keep_dims=True)
        threshold = tl.where(count >= k, threshold | bit, threshold)
        reached = tl.where(count >= k, count, reached)
        bit >>= 1
    above, tied = key > threshold, (key == threshold) & (key > 0)
    # One scan counts both, each in half of a word. Ties come behind all that is above them.
    marks = tl.where(above, 1, tl.where(tied, 1 << 16, 0))
    counts = _running_count(marks, LANES)
    all_above = tl.sum(above.to(tl.int32), 1, keep_dims=True)
    rank = tl.where(above, counts & 0xFFFF, all_above + (counts >> 16)) - 1
    return tl.where(above | tied, rank, k), tl.minimum(reached, k)


@triton.jit(do_not_specialize=["logits_row", "out_row", "rows", "k"])
def select(
    logits, logits_row, logits_column, lengths, lengths_row, out, out_row, out_column,
    starts, starts_row, rows, k,
    PER_SCORE: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr, DEALT: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, WIDE_K: tl.constexpr, LOADS: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """A score covers PER_SCORE of a row's length. With MASKED, -inf is never selected.

    With `starts`, column j stands for starts[j / BLOCK] + j mod BLOCK.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    length = tl.maximum(tl.load(lengths + row * lengths_row, row < rows, other=0), 0)
    length = tl.cdiv(length, PER_SCORE)
    scores, out = logits + row * logits_row, out + row * out_row
    place = tl.arange(0, TILE)[None, :]
    pile = tl.broadcast_to(place, (ROWS, TILE))

    if DEALT:
        step = tl.full([], TILE, tl.int32)
        while step < tl.max(length):
            best = _pile_maxima(scores, logits_column, pile, step, length, LOADS)
            rank, count = _rank_best(_ordered(best, pile < length), k, LANES)
            tl.store(out + rank * out_column, pile, rank < k)
            tl.debug_barrier()
            kept = (place % WIDE_K < count) & (place // WIDE_K < tl.cdiv(length, step))
            parent = tl.load(out + place % WIDE_K * out_column, kept, other=0)
            pile = tl.where(kept, parent + place // WIDE_K * step, length)
            step = tl.minimum(step.to(tl.int64) * (TILE // WIDE_K), tl.max(length)).to(tl.int32)
            tl.debug_barrier()

    best = tl.load(scores + pile.to(tl.int64) * logits_column, pile < length, other=0)
    valid = pile < length
    if MASKED:
        valid &= best > -float("inf")
    rank, count = _rank_best(_ordered(best, valid), k, LANES)
    if starts is not None:
        pile = tl.load(starts + row * starts_row + pile // BLOCK, rank < k, other=0) + pile % BLOCK
    tl.store(out + rank * out_column, pile, rank < k)
    spare = tl.arange(0, WIDE_K)[None, :]
    tl.store(out + spare * out_column, -1, (row < rows) & (spare >= count) & (spare < k))
