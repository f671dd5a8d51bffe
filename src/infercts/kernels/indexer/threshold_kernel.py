# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Finds the k best of a tile of scores in registers, by a search for their threshold.

Each step counts the scores that reach one guess. Once only one is lacking, the next best is taken.
That ends the search in about 7 steps on smooth scores, and bisection ends it on any. A place with
no score holds NaN, which reaches nothing.
"""

import triton
import triton.language as tl

from infercts.kernels.indexer import guessing
from infercts.kernels.indexer.lanes_kernel import by_lane, count_before, count_marks, max_of_lanes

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
def _best(score, LANES: tl.constexpr):
    """A maximum passes over NaN. Lanes compare keys: a warp has an instruction for that."""
    own = tl.maximum(tl.max(by_lane(score, LANES), 1), -float("inf"))
    return _score_of(max_of_lanes(_key_of(own)))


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
def _gap(bracket):
    return _key_of(bracket[1]) - _key_of(bracket[0])


@triton.jit
def _lacking(bracket, most):
    """The places that the scores from high up leave free, or 0 if the search has ended."""
    return tl.where(bracket[2] > most, most - bracket[3], 0)


@triton.jit
def _search(score, k, most, population, LANES: tl.constexpr):
    """Low and high, and how many scores reach each: k or more, if there are as many; and fewer.

    It ends when no more than `most` reach low, or when all between the two are equal.
    """
    total = count_marks(score == score, LANES)
    low, best = -_best(score * -1.0, LANES), _best(score, LANES)
    high = _score_of(_key_of(best + 0.0) + 1)  # what follows -0 would still equal it
    bracket = low, high, total, tl.zeros_like(total)

    # A guess that falls just short is nearly as good as a hit, so the aim is a little low.
    guide, steps = guessing.start(total, k - 1, most - 1, population), 0
    while (steps < _GUESSES) & (tl.max(_lacking(bracket, most)) > 1):
        guess = guessing.between(bracket[0], bracket[1], guide)
        guess = tl.where((guess > bracket[0]) & (guess < bracket[1]), guess, bracket[0])
        count = count_marks(score >= guess, LANES)
        bracket = _narrowed(bracket, guess, count, k)
        guide, steps = guessing.learn(guide, count, k), steps + 1

    # Two scores at the threshold may be very close, and guesses would be slow to part them.
    guess = bracket[1]
    if tl.max(bracket[2]) > most:
        guess = tl.maximum(_best(tl.where(score >= guess, float("nan"), score), LANES), bracket[0])

    while tl.max(((bracket[2] > most) & (_gap(bracket) > 1)).to(tl.int32)) > 0:
        guess = tl.where(bracket[2] > most, guess, bracket[0])
        bracket = _narrowed(bracket, guess, count_marks(score >= guess, LANES), k)
        guess = _score_of(_key_of(bracket[0]) + _gap(bracket) // 2)
    return bracket


@triton.jit
def rank_best(score, k, most, population, LANES: tl.constexpr):
    """Which are a row's k to `most` best scores, and a place below `most` for each of those.

    Also how many they are, and a score that parts them from the rest. `population` only
    guides the search: the scores are the best of so many.
    """
    low, high, from_low, from_high = _search(score, k, most, population, LANES)
    if tl.max(from_low) > most:  # some row has more ties than places
        ties = (score >= low) & ~(score >= high) & (from_low > most)
        surplus = ties & (count_before(ties, LANES) >= most - from_high)
        score = tl.where(surplus, float("nan"), score)
    chosen = score >= low
    return chosen, count_before(chosen, LANES), tl.minimum(from_low, most), low
