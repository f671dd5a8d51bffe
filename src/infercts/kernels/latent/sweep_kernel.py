# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""The loop of one block of rows over tiles of keys, which dense and sparse attention share.

Each of those supplies two functions, which take its own tuple `source`. LOCATE gives the places of
a tile's keys, and which of them exist. HIDE sets the scores that a row must not see to -inf.
"""

import triton
import triton.language as tl

from infercts.kernels.latent.keys_kernel import load_keys, load_pieces, opaque
from infercts.kernels.latent.softmax_kernel import VALUE_SIZE, weigh
from infercts.kernels.latent.tiles import FEWEST_ROWS

_NARROW = tl.constexpr(FEWEST_ROWS)


@triton.jit
def indices(COUNT: tl.constexpr):
    return tl.arange(0, COUNT)


@triton.jit
def _scores(queries, keys, scale):
    """Each piece's product is scaled before it is added, so that none feeds the next.

    A wide block has the order of Hopper's own loop instead, here and in its sums of weights.
    """
    if queries[0].shape[0] > _NARROW:
        score = tl.dot(queries[0], tl.trans(keys[0]))
        for i in tl.static_range(1, len(keys)):
            score = tl.dot(queries[i], tl.trans(keys[i]), score)
        return score * scale
    score = tl.dot(queries[0], tl.trans(keys[0])) * scale
    for i in tl.static_range(1, len(keys)):
        score += tl.dot(queries[i], tl.trans(keys[i])) * scale
    return opaque(score)


@triton.jit
def sweep(
    q_rows, stride_q, mask_row, source, first_tile, end_tile, scale,
    LOCATE: tl.constexpr, HIDE: tl.constexpr, FORMAT: tl.constexpr,
    KEYS: tl.constexpr, EDGES: tl.constexpr,
):  # fmt: skip
    """Each row's largest score, its sum of weights, and its weighted values in a key's pieces."""
    ROWS: tl.constexpr = q_rows.shape[0]
    dtype: tl.constexpr = q_rows.dtype.element_ty
    queries = load_pieces(q_rows, mask_row, stride_q, dtype, EDGES)
    maximum = tl.full([ROWS], float("-inf"), tl.float32)
    weights = tl.full([ROWS, 1 if ROWS > _NARROW else KEYS], 0, tl.float32)  # summed over tiles
    totals = ()
    for i in tl.static_range(len(EDGES) - 1):
        if EDGES[i] < VALUE_SIZE:
            totals += (tl.full([ROWS, EDGES[i + 1] - EDGES[i]], 0, tl.float32),)
    for tile in tl.range(first_tile, end_tile, disable_licm=True):
        places, exists = LOCATE(source, tile, tl.arange(0, KEYS), FORMAT)
        keys = load_keys(places, exists, dtype, FORMAT, EDGES)
        score = _scores(queries, keys, scale)
        score = HIDE(score, source, tile, tl.arange(0, ROWS), tl.arange(0, KEYS), exists)
        weight, decay, maximum = weigh(score, maximum)
        rounded = weight.to(dtype)
        if ROWS > _NARROW:
            weight = tl.sum(weight, 1)[:, None]
        weights = weights * decay[:, None] + weight
        sums = ()
        # Last piece first: if v4's rotary product ends the loop, ptxas serialises all the others.
        for i in tl.static_range(len(totals) - 1, -1, -1):
            sums = (tl.dot(rounded, keys[i], totals[i] * decay[:, None]),) + sums
        totals = sums
    return maximum, tl.sum(weights, 1), totals


@triton.jit
def store(rows, stride, mask, totals, factor, EDGES: tl.constexpr):
    for i in tl.static_range(len(totals)):
        total = totals[i] * factor[:, None]
        offs = tl.arange(EDGES[i], EDGES[i + 1]).to(tl.int64) * stride
        tl.store(rows[:, None] + offs[None, :], total.to(rows.dtype.element_ty), mask=mask[:, None])
