"""RoPE, the norms and the gates. Each gives the exact result, and how far from it one may be.

A result has the type of the first argument. docs/tokenwise.md argues the bounds.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from reference.intervals import Interval
from reference.rounding import FP32_STEP, FP32_TINY

Answer = tuple[Tensor, Tensor]
_FAST_TANH = 2.0**-12  # half the error of the instruction tanh.approx


def rope(
    x: Tensor,
    cos_sin: Tensor,
    *,
    interleaved: bool,
    offset: int = 0,
    inverse: bool = False,
    roundings: Collection[str] = (),
) -> Answer:
    """x is [T, heads, D], and cos_sin has each token's own row of the table."""

    def kept(value: Interval) -> Interval:
        return value.maybe_rounded(x.dtype) if "16-bit-products" in roundings else value

    pair, pairs = torch.arange(cos_sin.shape[1] // 2), cos_sin.shape[1] // 2
    first = offset + (2 * pair if interleaved else pair)
    second = first + (1 if interleaved else pairs)
    a, b = Interval.of(x[..., first]), Interval.of(x[..., second])
    cos, sin = (kept(Interval.of(half)) for half in cos_sin[:, None].chunk(2, -1))
    sin = -sin if inverse else sin
    want, bound = x.double(), torch.zeros(x.shape, dtype=torch.float64)
    want[..., first], bound[..., first] = (kept(a * cos) + -kept(b * sin)).answer(x.dtype)
    want[..., second], bound[..., second] = (kept(b * cos) + kept(a * sin)).answer(x.dtype)
    return want, bound


def _sigmoid(z: Interval) -> Interval:
    """A fast exp errs in proportion to its argument, which counts where the result is small."""
    curve = Interval(z.exact.sigmoid(), z.low.sigmoid(), z.high.sigmoid())
    return curve.widened(8 + 2 * z.exact.abs() * (1 - curve.exact))


def _normalized(z: Interval, eps: float, centered: bool = False) -> Interval:
    variance = square = z.squared().row_mean()
    if centered:  # or as the mean square less the squared mean, which cancels
        z = z + -z.row_mean()
        cancelled = 3 * (z.exact.shape[-1] + 4) * FP32_STEP * square.high
        variance = z.squared().row_mean().widened(0, cancelled)
    ends = variance.exact, variance.high, variance.low.clamp(min=0)
    return z * Interval(*((end + eps).rsqrt() for end in ends)).widened(6)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    weight_offset: float = 0.0,
    centered: bool = False,
    bias: Tensor | None = None,
) -> Answer:
    """Of `out`. The residual must become the sum, rounded."""
    z = Interval.of(x)
    if residual is not None:
        z = (z + Interval.of(residual)).maybe_rounded(x.dtype)
    gain = Interval.of(weight.double() + weight_offset).widened()
    out = _normalized(z, eps, centered).maybe_rounded(x.dtype) * gain
    return (out if bias is None else out + Interval.of(bias)).answer(x.dtype)


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    function: str = "silu",
    gate_first: bool = False,
) -> Answer:
    z, factor = Interval.of(x), _sigmoid(Interval.of(gate))
    if function == "silu":
        factor *= Interval.of(gate)
    out = _normalized(z * factor if gate_first else z, eps).maybe_rounded(x.dtype)
    out *= Interval.of(weight)
    return (out if gate_first else out.maybe_rounded(x.dtype) * factor).answer(x.dtype)


def gated_activation(
    x: Tensor,
    function: str = "silu",
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    interleaved: bool = False,
    roundings: Collection[str] = (),
) -> Answer:
    def kept(value: Interval) -> Interval:
        return value.maybe_rounded(x.dtype) if "16-bit-products" in roundings else value

    wide, limit = x.double(), math.inf if limit is None else limit
    gate, up = (wide[:, 0::2], wide[:, 1::2]) if interleaved else wide.chunk(2, 1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if function == "silu":
        share = _sigmoid(kept(Interval.of(alpha * gate).widened(2)))
    else:  # one plus a value near -1 keeps only an absolute accuracy
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        odd = inner.tanh() if function == "gelu-tanh" else (gate / math.sqrt(2)).erf()
        share = Interval.of((1 + odd) / 2).widened(0, 8 * FP32_STEP)
    if "fast-tanh" in roundings and function != "gelu":
        share = share.widened(0, _FAST_TANH)
    activated = (Interval.of(gate) * kept(share)).maybe_rounded(x.dtype)
    shifted = Interval.of(up + beta).widened(1, FP32_STEP * abs(beta) + FP32_TINY)
    return (activated * kept(shifted)).answer(x.dtype)


def gated_add(x: Tensor, gate: Tensor | None, addend: Tensor | None) -> Answer:
    out = Interval.of(x)
    if gate is not None:
        out = (out * _sigmoid(Interval.of(gate)).maybe_rounded(x.dtype)).maybe_rounded(x.dtype)
    return (out if addend is None else out + Interval.of(addend)).answer(x.dtype)
