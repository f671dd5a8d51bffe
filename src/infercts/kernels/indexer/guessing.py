# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Guesses a top-k threshold, by the Illinois method. A bad guess costs time, and nothing else.

A guide holds the population, the aim, how far the two ends miss it, and which end moved last.
"""

import triton
import triton.language as tl


@triton.jit
def _log_odds(count, population):
    """Nearly linear in the threshold, for bell-shaped scores. A float's bits serve as its log."""
    above, below = tl.cast(count, tl.float32) + 0.5, population - count + 0.5
    return (above.to(tl.int32, bitcast=True) - below.to(tl.int32, bitcast=True)).to(tl.float32)


@triton.jit
def start(total, k, most, population):
    population = tl.maximum(population, total)
    aim = _log_odds((k + most) // 2, population)
    over, under = _log_odds(total, population) - aim, aim - _log_odds(0, population)
    return population, aim, over, under, tl.zeros_like(total)


@triton.jit
def between(low, high, guide):
    return low + (high - low) * (guide[2] / (guide[2] + guide[3]))


@triton.jit
def learn(guide, count, k):
    """An end that stays twice counts for half, or it would stay for good."""
    population, aim, over, under, last_moved = guide
    miss, moved = _log_odds(count, population) - aim, tl.where(count >= k, -1, 1)
    relief = tl.where(moved == last_moved, 0.5, 1.0)
    over = tl.where(count >= k, miss, over * relief)
    under = tl.where(count >= k, under * relief, -miss)
    return population, aim, over, under, moved
