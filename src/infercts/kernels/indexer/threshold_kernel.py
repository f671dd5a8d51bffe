# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Finds the k best of a tile of scores in registers, by a search for their threshold.

Each step counts the scores that reach one guess. Guessing ends the search in about 7 steps on
smooth scores, and bisection ends it on any. A place with no score holds NaN, which reaches nothing.
"""

import triton
import triton.language as tl

from infercts.kernels.indexer import guessing

_GUESSES = tl.constexpr(14)


@triton.jit
def _key_of(score):
    """Neighbouring floats have neighbouring keys."""
    bits = score.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _score_of(key):
    bits = key.to(tl.int32, bitcast=True)
    return (bits ^ (~bits >> 31 | -(2**31))).to(tl.float32, bitcast=True)


@triton.jit
def _by_lane(tile, LANES: tl.constexpr):
    """What one lane holds lies along axis 1, where it is summed with no exchange."""
    return tile.reshape(tile.shape[0], tile.shape[1] // LANES, LANES)


@triton.jit
def count_marks(marks, LANES: tl.constexpr):
    """A lane counts in floats, which have twice the rate."""
    own = tl.sum(_by_lane(tl.where(marks, 1.0, 0.0), LANES), 1)
    return tl.sum(own.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _narrowed(bracket, guess, count, k):
    low, high, from_low, from_high = bracket
    is_low = count >= k
    return (
        tl.where(is_low, guess, low),
        tl.where(is_low, high, guess),
        tl.where(is_low, count, from_low),
        tl.where(is_low, from_high, count),
    )


@triton.jit
def _search(score, k, most, population, LANES: tl.constexpr):
    """Low and high, and how many scores reach each: k or more, if there are as many; and fewer.

    It ends when no more than `most` reach low, or when all between the two are equal.
    """
    exists = score == score
    total = count_marks(exists, LANES)
    low = tl.min(tl.where(exists, score, float("inf")), 1, keep_dims=True)
    best = tl.max(tl.where(exists, score, -float("inf")), 1, keep_dims=True)
    high = _score_of(_key_of(best + 0.0) + 1)  # what follows -0 would still equal it
    bracket = low, high, total, tl.zeros_like(total)

    guide, steps = guessing.start(total, k, most, population), 0
    while (steps < _GUESSES) & (tl.max(bracket[2]) > most):
        guess = guessing.between(bracket[0], bracket[1], guide)
        guess = tl.where((guess > bracket[0]) & (guess < bracket[1]), guess, bracket[0])
        count = count_marks(score >= guess, LANES)
        bracket = _narrowed(bracket, guess, count, k)
        guide, steps = guessing.learn(guide, count, k), steps + 1

    gap = _key_of(bracket[1]) - _key_of(bracket[0])
    while tl.max(((bracket[2] > most) & (gap > 1)).to(tl.int32)) > 0:
        middle = tl.where(bracket[2] > most, _score_of(_key_of(bracket[0]) + gap // 2), bracket[0])
        bracket = _narrowed(bracket, middle, count_marks(score >= middle, LANES), k)
        gap = _key_of(bracket[1]) - _key_of(bracket[0])
    return bracket


@triton.jit
def rank_best(score, k, most, population, LANES: tl.constexpr):
    """A place below `most` for each of a row's k to `most` best scores; a later one for the rest.

    Also how many places are taken, and a score that parts those from the rest. `population` only
    guides the search: the scores are the best of so many.
    """
    low, high, from_low, from_high = _search(score, k, most, population, LANES)
    above, reaches = score >= high, score >= low
    # One scan counts both kinds, each in half of a word. Ties come behind all that is above them.
    marks = _by_lane(tl.where(above, 1, tl.where(reaches, 1 << 16, 0)), LANES)
    own = tl.sum(marks, 1)
    before = tl.cumsum(own, 1) - own + (from_high << 16)
    counts = (before[:, None, :] + tl.cumsum(marks, 1)).reshape(score.shape)
    rank = tl.where(above, counts & 0xFFFF, counts >> 16) - 1
    return tl.where(reaches, rank, most), tl.minimum(from_low, most), low
