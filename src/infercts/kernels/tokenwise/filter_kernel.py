# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Top-k and top-p with no sort and no scratch: a program bisects for its row's last kept logit.

It keeps the two best logits of each lane in registers, with the best of the rest. A step of the
search reads the row again only if its pivot is not above that one.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel

_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _tile(row, start, BLOCK: tl.constexpr):
    """`row` is a pointer, a stride and a width."""
    column = start + tl.arange(0, BLOCK)
    return row[0] + column.to(tl.int64) * row[1], column < row[2]


@triton.jit
def _shortlist(row, BLOCK: tl.constexpr):
    first = tl.full([BLOCK], -_INFINITY, tl.float32)
    second, rest = first, first
    for start in range(0, row[2], BLOCK):
        place, mask = _tile(row, start, BLOCK)
        x = tl.load(place, mask, other=-_INFINITY)
        rest = tl.maximum(rest, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(first, x))
        first = tl.maximum(first, x)
    return first, second, tl.max(rest)


@triton.jit
def _add(sums, x, pivot, top, BY_MASS: tl.constexpr):
    weight = sums[0] + tl.where(x >= pivot, tl.exp(x - top) if BY_MASS else 1.0, 0.0)
    least = tl.where(x >= pivot, tl.minimum(sums[1], x), sums[1])
    return weight, least, tl.where(x < pivot, tl.maximum(sums[2], x), sums[2])


@triton.jit
def _split(row, best, pivot, top, BY_MASS: tl.constexpr):
    """The count or mass of the logits from `pivot` up, the least of those, and the next below."""
    first, second, rest = best
    BLOCK: tl.constexpr = first.shape[0]
    zeros = tl.zeros_like(first)
    sums = zeros, zeros + _INFINITY, zeros + tl.where(pivot > rest, rest, -_INFINITY)
    if pivot > rest:
        sums = _add(_add(sums, first, pivot, top, BY_MASS), second, pivot, top, BY_MASS)
    else:
        for start in range(0, row[2], BLOCK):
            place, mask = _tile(row, start, BLOCK)
            sums = _add(sums, tl.load(place, mask, other=-_INFINITY), pivot, top, BY_MASS)
    return tl.sum(sums[0]), tl.min(sums[1]), tl.max(sums[2])


@triton.jit
def _search(row, best, low, top, goal, BY_MASS: tl.constexpr):
    """The greatest logit from which the weight reaches `goal`, and the weight above that logit.

    Each step moves one end strictly inward, to a logit of the row, so it ends on any contents.
    """
    high, above = top, tl.zeros([], tl.float32)
    while low < high:
        bottom = tl.where(high > best[2], tl.maximum(low, best[2]), low)  # the shortlist first
        middle = bottom * 0.5 + high * 0.5
        pivot = tl.where(middle > bottom, middle, high)
        weight, least, below = _split(row, best, pivot, top, BY_MASS)
        if weight >= goal:
            low = least
        else:
            high, above = below, weight
    return low, above


@triton.jit
def filter_logits(
    logits, strides, ks, ks_strides, ps, ps_strides, width,
    BLOCK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """All that tie with the k-th stay. Of those that tie at top-p's end, the first ones stay."""
    follow_previous_kernel(HOPPER)
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * strides[0], strides[1], width
    best = _shortlist(row, BLOCK)
    top = tl.max(best[0])
    cut, ties = tl.full([], _LOWEST, tl.float32), tl.full([], _INFINITY, tl.float32)
    if ks is not None:
        k = tl.load(ks + token * ks_strides[0])
        if k < width:
            cut = _search(row, best, cut, top, k.to(tl.float32), False)[0]
    if ps is not None:
        p = tl.load(ps + token * ps_strides[0])
        if p < 1:
            goal = p * _split(row, best, cut, top, True)[0]
            cut, above = _search(row, best, cut, top, goal, True)
            ties = tl.maximum(tl.ceil((goal - above) / tl.exp(cut - top)), 1.0)
    for start in range(0, width, BLOCK):
        place, mask = _tile(row, start, BLOCK)
        x = tl.load(place, mask, other=-_INFINITY)
        is_kept, is_tied = x >= cut, (x == cut).to(tl.float32)
        tied = tl.sum(is_tied)
        if tied > tl.maximum(ties, 0.0):
            is_kept &= (x > cut) | (tl.cumsum(is_tied) <= ties)
        ties -= tied
        tl.store(place, tl.where(is_kept, x, -_INFINITY), mask)
