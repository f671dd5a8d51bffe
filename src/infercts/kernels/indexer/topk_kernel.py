# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Exact top-k for rows of any length, with no barrier between programs.

A row that is longer than a tile is first cut down to one, in either of two ways.

Shortlists: many programs each list the best of an interleaved slice of the row. That serves if k of
the listed scores are at least as good as any that was left out, which is checked.

Dealing, which always serves: the row is dealt, in runs of neighbours, into as many piles as a tile
has places. Its k best scores lie in the k piles with the best maxima, however ties are broken.
Those piles are dealt again into smaller ones, until all their scores fit in a tile.
"""

import triton
import triton.language as tl

from infercts.kernels.barrier import memory_barrier
from infercts.kernels.hopper import fetch_into_cache, follow_previous_kernel
from infercts.kernels.indexer.lanes_kernel import count_marks
from infercts.kernels.indexer.threshold_kernel import rank_best

_SLICE_RUN = tl.constexpr(16)  # neighbours that go to one slice


@triton.jit
def _marked(score, valid):
    """NaN in a row counts as -inf, since here it marks a place with no score."""
    return tl.where(valid, tl.maximum(score, -float("inf")), float("nan"))


@triton.jit
def _gather_scores(scores, stride, column, valid):
    """With `valid` for a mask, ptxas would wait for each load before it began the next."""
    return _marked(tl.load(scores + tl.where(valid, column, 0).to(tl.int64) * stride), valid)


@triton.jit
def _column_of(place, part, SLICES: tl.constexpr):
    return (place // _SLICE_RUN * SLICES + part) * _SLICE_RUN + place % _SLICE_RUN


@triton.jit
def _in_scores(length, score_bits):
    return (length + (1 << score_bits) - 1) >> score_bits


# A build takes seconds, so sizes that cost no time as arguments are not specialised.
_LISTING = "lengths", "lengths_row", "score_bits", "lists_row"
_SELECTING = "slices", "out", "out_row", "starts", "starts_row", "block_bits"


@triton.jit(do_not_specialize=["logits", "logits_row", *_LISTING])
def shortlist(
    logits, logits_row, logits_column, lengths, lengths_row, score_bits, lists, lists_row,
    TILE: tl.constexpr, SLICES: tl.constexpr, SLICE: tl.constexpr, LANES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """A row of `lists` gets TILE columns or -1, and then each slice's bound on its other scores."""
    LISTED: tl.constexpr = TILE // SLICES
    row, part = (tl.program_id(0) // SLICES).to(tl.int64), tl.program_id(0) % SLICES
    if HOPPER and part == 0:  # requests for one line would wait for each other
        fetch_into_cache(lengths + row * lengths_row, HOPPER)
    follow_previous_kernel(HOPPER)
    length = _in_scores(tl.load(lengths + row * lengths_row), score_bits)
    if length <= TILE:
        return
    # As a sum, so that a lane's addresses differ by constants.
    rounds = tl.arange(0, SLICE // LANES)[:, None] * (LANES * SLICES)
    column = (rounds + _column_of(tl.arange(0, LANES)[None, :], part, SLICES)).reshape(1, SLICE)
    score = _gather_scores(logits + row * logits_row, logits_column, column, column < length)
    chosen, rank, count, bound = rank_best(score, LISTED * 5 // 8, LISTED, 0, LANES)

    lists += row * lists_row
    own, spare = lists + part * LISTED, tl.arange(0, LISTED)[None, :]
    tl.store(own + rank, column, chosen)
    tl.store(own + spare, -1, spare >= count)
    bound = tl.where(_column_of(count, part, SLICES) < length, bound, -float("inf"))
    tl.store(lists + TILE + part, tl.max(bound).to(tl.int32, bitcast=True))


@triton.jit
def _pile_maxima(scores, stride, pile, step, length, RUN: tl.constexpr, LOADS: tl.constexpr):
    """The best score in the runs pile, pile + step, ... of one row. A maximum passes over NaN."""
    # A load is wide only if its mask is the same for the whole run, so a last, short one is apart.
    runs, along = length // RUN, tl.arange(0, RUN)[None, None, :]
    last = runs * RUN + along
    short = tl.load(scores[:, :, None] + last.to(tl.int64) * stride, last < length, -float("inf"))
    best = tl.where(pile == runs % step, tl.maximum(tl.max(short, 2), -float("inf")), -float("inf"))
    column = pile[:, :, None].to(tl.int64) * RUN + along
    for first in range(0, tl.cdiv(runs, step), LOADS):
        for load in tl.static_range(LOADS):
            skipped = step.to(tl.int64) * (first + load)
            inside = pile[:, :, None] < tl.maximum(runs - skipped, 0).to(tl.int32)
            places = scores[:, :, None] + skipped * RUN * stride + column * stride
            best = tl.maximum(best, tl.max(tl.load(places, inside, -float("inf")), 2))
    return best


@triton.jit
def _deal(
    scores, stride, length, out, out_column, k, TILE: tl.constexpr, WIDE_K: tl.constexpr,
    DEALS: tl.constexpr, RUN: tl.constexpr, LOADS: tl.constexpr, LANES: tl.constexpr,
    CDNA: tl.constexpr,
):  # fmt: skip
    """A tile of columns that holds one row's k best, and a score that those reach."""
    pile, least = tl.arange(0, TILE)[None, :], tl.full([1, 1], -float("inf"), tl.float32)
    runs, step = tl.cdiv(length, RUN), tl.full([], TILE, tl.int32)
    kept, child = tl.arange(0, WIDE_K)[None, :], tl.arange(0, TILE // WIDE_K)[:, None]
    for deal in tl.static_range(DEALS):
        best = _pile_maxima(scores, stride, pile, step, length, RUN, LOADS)
        best = tl.where((pile < runs) & (best >= least), best, float("nan"))
        chosen, rank, _, least = rank_best(best, k, k, tl.minimum(runs, step), LANES)
        tl.store(out + rank * out_column, pile, chosen)
        memory_barrier(CDNA)
        parent = tl.load(out + kept * out_column, kept < k, other=runs)
        memory_barrier(CDNA)
        # A pile's places now go to smaller piles; after the last deal, to its single scores.
        if deal < DEALS - 1:
            pile = (parent + child * step).reshape(1, TILE)
            step *= TILE // WIDE_K
    run = parent + tl.minimum(child // RUN, tl.cdiv(runs, step)) * step
    return (tl.minimum(run, runs) * RUN + child % RUN).reshape(1, TILE), least


@triton.jit(do_not_specialize=["row_runs", *_LISTING, *_SELECTING, "rows", "width", "k"])
def select(
    logits, row_runs, logits_column, lengths, lengths_row, score_bits, lists, lists_row, slices,
    out, out_row, out_column, starts, starts_row, block_bits, rows, width, k,
    TILE: tl.constexpr, WIDE_SLICES: tl.constexpr, MASKED: tl.constexpr, ROWS: tl.constexpr,
    WIDE_K: tl.constexpr, DEALS: tl.constexpr, RUN: tl.constexpr, WHOLE_RUNS: tl.constexpr,
    LOADS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr, CDNA: tl.constexpr,
):  # fmt: skip
    """A score covers 2^score_bits of a row's length. With MASKED, -inf is never selected.

    With `starts`, columns come in blocks of 2^block_bits, and it holds what the first of each
    stands for. With WHOLE_RUNS, `row_runs` counts the rows' stride in runs, and else in scores.
    With several ROWS, WIDE_K may be less than k.
    """
    follow_previous_kernel(HOPPER)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    length = _in_scores(tl.load(lengths + row * lengths_row, row < rows, other=0), score_bits)
    scores, out = logits + row * row_runs * (RUN if WHOLE_RUNS else 1), out + row * out_row
    place = tl.arange(0, TILE)[None, :]
    column, least = tl.broadcast_to(place, (ROWS, TILE)), tl.full([1, 1], -float("inf"), tl.float32)

    if not DEALS:  # the load need not wait for the length
        loaded = (column < width) & (row < rows)
        best = tl.load(scores + column.to(tl.int64) * logits_column, loaded)
        best = _marked(best, column < length)
    else:  # a program has one row
        best, is_cut_down = tl.zeros([1, TILE], tl.float32), False
        if lists is not None:
            lists += row * lists_row
            column = tl.where(length > TILE, tl.load(lists + place), -1)  # else it has no lists
            bounds = tl.load(lists + TILE + (tl.arange(0, WIDE_SLICES)[None, :] & (slices - 1)))
            least = tl.max(bounds.to(tl.float32, bitcast=True), 1, keep_dims=True)
            best = _gather_scores(scores, logits_column, column, column >= 0)
            is_cut_down = tl.max(count_marks(best >= least, LANES) - tl.minimum(k, length)) >= 0
        if not is_cut_down:
            column, least = place, tl.full([1, 1], -float("inf"), tl.float32)
            if tl.max(length) > TILE:
                column, least = _deal(
                    scores, logits_column, tl.max(length), out, out_column, k,
                    TILE, WIDE_K, DEALS, RUN, LOADS, LANES, CDNA,
                )  # fmt: skip
            best = _gather_scores(scores, logits_column, column, column < length)
        best = tl.where(best >= least, best, float("nan"))

    if MASKED:
        best = tl.where(best > -float("inf"), best, float("nan"))
    chosen, rank, count, _ = rank_best(best, k, k, 0 if MASKED else length, LANES)
    if starts is not None:
        start = tl.load(starts + row * starts_row + (column >> block_bits), chosen, other=0)
        column = start + (column & ((1 << block_bits) - 1))
    tl.store(out + rank * out_column, column, chosen)
    for first in range(0, k if ROWS > 1 else WIDE_K, WIDE_K):
        spare = first + tl.arange(0, WIDE_K)[None, :]
        tl.store(out + spare * out_column, -1, (row < rows) & (spare >= count) & (spare < k))
