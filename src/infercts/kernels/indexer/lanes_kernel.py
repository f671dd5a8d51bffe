# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Counts and maxima along the rows of a tile, with few exchanges between its LANES lanes."""

import triton
import triton.language as tl

_WARP = tl.constexpr(32)  # half of one on AMD, which changes no result
_CHAINS = tl.constexpr(4)  # of a lane's additions, side by side
_WHOLE, _WHOLE_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)  # its last bit counts ones


@triton.jit
def by_lane(tile, LANES: tl.constexpr):
    """What one lane holds lies along axis 1, where it is summed with no exchange."""
    return tile.reshape(tile.shape[0], tile.shape[1] // LANES, LANES)


@triton.jit
def _in_every_warp(per_warp):
    """Each warp gets all warps' values, and then zeros. A plain reduction would exchange twice."""
    if per_warp.shape[0] == 1:  # Triton 3.6 cannot gather in several rows
        lane, warps = tl.arange(0, _WARP)[None, :], per_warp.shape[1]
        per_warp = tl.where(lane < warps, tl.gather(per_warp, lane % warps, 1), 0)
    return per_warp


@triton.jit
def max_of_lanes(unsigned):
    return tl.max(_in_every_warp(tl.max(by_lane(unsigned, _WARP), 2)), 1, keep_dims=True)


@triton.jit
def _ones(marks, LANES: tl.constexpr):
    """A lane counts in floats, which have twice the rate."""
    return by_lane(tl.where(marks, 1.0, 0.0), LANES)


@triton.jit
def count_marks(marks, LANES: tl.constexpr):
    ones = _ones(marks, LANES)
    if ones.shape[1] > _CHAINS:
        ones = tl.sum(ones.reshape(ones.shape[0], ones.shape[1] // _CHAINS, _CHAINS, LANES), 1)
    per_warp = tl.sum(by_lane(tl.sum(ones, 1).to(tl.int32), _WARP), 2)
    return tl.sum(_in_every_warp(per_warp), 1, keep_dims=True)


@triton.jit
def count_before(marks, LANES: tl.constexpr):
    """For each mark, how many come before it in the order of lanes."""
    ones = _ones(marks, LANES)
    is_first = tl.arange(0, ones.shape[1])[None, :, None] == 0
    within = tl.cumsum(tl.where(is_first, ones + _WHOLE, ones), 1).to(tl.int32, bitcast=True)
    own = tl.sum(ones, 1).to(tl.int32)
    before = tl.cumsum(own, 1) - own - (_WHOLE_BITS + 1)
    return (before[:, None, :] + within).reshape(marks.shape)
