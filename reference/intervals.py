"""A value in float64, with the least and the greatest that a correct kernel may have for it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from reference.rounding import FP32_STEP, FP32_TINY

_EXPONENT_BITS = 0x7FF << 52


def _step(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between neighbouring values of the type, at x."""
    binade = (x.contiguous().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp(min=torch.finfo(dtype).smallest_normal) * torch.finfo(dtype).eps


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest, ties to even, as if the type had no largest value."""
    step = _step(x, dtype)
    return (x / step).round_().mul_(step)


@dataclass(frozen=True)
class Interval:
    exact: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def of(x: Tensor) -> Interval:
        x = x.double()
        return Interval(x, x, x)

    def widened(self, steps: Tensor | float = 1, by: Tensor | float = FP32_TINY) -> Interval:
        """By so many fp32 roundings, and by an absolute amount."""
        slack = torch.maximum(-self.low, self.high) * (steps * FP32_STEP) + by
        return Interval(self.exact, self.low - slack, self.high + slack)

    def maybe_rounded(self, dtype: torch.dtype) -> Interval:
        """A kernel may keep it in that type, or not."""
        low, high = rounded(self.low, dtype), rounded(self.high, dtype)
        return Interval(self.exact, low.minimum(self.low), high.maximum(self.high))

    def __neg__(self) -> Interval:
        return Interval(-self.exact, -self.high, -self.low)

    def __add__(self, other: Interval) -> Interval:
        ends = self.low + other.low, self.high + other.high
        return Interval(self.exact + other.exact, *ends).widened()

    def __mul__(self, other: Interval) -> Interval:
        a, b = self.low * other.low, self.high * other.high
        c, d = self.low * other.high, self.high * other.low
        low, high = a.minimum(b).minimum(c.minimum(d)), a.maximum(b).maximum(c.maximum(d))
        return Interval(self.exact * other.exact, low, high).widened()

    def squared(self) -> Interval:
        nearest = self.low.clamp(min=0) + self.high.clamp(max=0)
        return Interval(self.exact**2, nearest**2, torch.maximum(-self.low, self.high) ** 2)

    def row_mean(self) -> Interval:
        """Summed in fp32, in any order."""
        sizes = torch.maximum(-self.low, self.high).mean(-1, keepdim=True)
        means = Interval(*(x.mean(-1, keepdim=True) for x in (self.exact, self.low, self.high)))
        return means.widened(0, (self.exact.shape[-1] + 4) * FP32_STEP * sizes + FP32_TINY)

    def answer(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The exact result, and how far from it a result of that type may be."""
        ends = self.exact - rounded(self.low, dtype), rounded(self.high, dtype) - self.exact
        return self.exact, torch.maximum(*ends).maximum(_step(self.exact, dtype) / 2)
