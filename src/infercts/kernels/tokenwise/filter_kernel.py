# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Top-k and top-p with no sort and no scratch: a program bisects for its row's last kept logit."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel

_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _split(row, stride, width, pivot, top, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The count or mass of the logits from `pivot` up, the least of those, and the next below."""
    weight = tl.zeros([BLOCK], tl.float32)
    least = tl.full([BLOCK], _INFINITY, tl.float32)
    below = tl.full([BLOCK], -_INFINITY, tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(row + column.to(tl.int64) * stride, column < width, other=-_INFINITY)
        weight += tl.where(x >= pivot, tl.exp(x - top) if BY_MASS else 1.0, 0.0)
        least = tl.where(x >= pivot, tl.minimum(least, x), least)
        below = tl.where(x < pivot, tl.maximum(below, x), below)
    return tl.sum(weight), tl.min(least), tl.max(below)


@triton.jit
def _search(row, stride, width, low, top, goal, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest logit from which the weight reaches `goal`, and the weight above that logit.

    Each pass moves one end strictly inward, to a logit of the row, so it ends on any contents.
    """
    high, above = top, tl.zeros([], tl.float32)
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        weight, least, below = _split(row, stride, width, pivot, top, BY_MASS, BLOCK)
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
    row, stride = logits + token * strides[0], strides[1]
    top = _split(row, stride, width, _INFINITY, 0.0, False, BLOCK)[2]
    cut, ties = tl.full([], _LOWEST, tl.float32), tl.full([], _INFINITY, tl.float32)
    if ks is not None:
        k = tl.load(ks + token * ks_strides[0])
        if k < width:
            cut = _search(row, stride, width, cut, top, k.to(tl.float32), False, BLOCK)[0]
    if ps is not None:
        p = tl.load(ps + token * ps_strides[0])
        if p < 1:
            goal = p * _split(row, stride, width, cut, top, True, BLOCK)[0]
            cut, above = _search(row, stride, width, cut, top, goal, True, BLOCK)
            ties = tl.maximum(tl.ceil((goal - above) / tl.exp(cut - top)), 1.0)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        place = row + column.to(tl.int64) * stride
        x = tl.load(place, column < width, other=-_INFINITY)
        is_tied = (x == cut).to(tl.float32)
        is_kept = (x > cut) | ((x == cut) & (tl.cumsum(is_tied) <= ties))
        ties -= tl.sum(is_tied)
        tl.store(place, tl.where(is_kept, x, -_INFINITY), column < width)
