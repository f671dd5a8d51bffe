"""A layer of experts in float64, with the error that the legal roundings can cause.

Each quantity is a value and a radius. docs/moe.md argues each term.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from reference.quantized import Quantizer, block_maxima, nearest, spread
from reference.rounding import FP32_STEP, FP32_TINY, unit_roundoff

_LOWEST_SILU = -1.2784645427610738  # where z * sigmoid(z) is least
_E4M3_ROUNDOFF, _E4M3_UNDERFLOW = 2.0**-4, 2.0**-10
_LEAST_FP8_AMAX = 1e-4  # the highest floor that a quantiser is known to put on a block's maximum
_LEAST_FP8_LIMIT = 224
_SHORT_STEP = 2.0**-13  # of an fp8 matrix instruction's sum


@dataclass(frozen=True)
class Expert:
    """In float64, dequantised."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | float = 0.0
    down_bias: Tensor | float = 0.0


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """What a kernel computes, and the roundings that it may make on the way."""

    dtype: torch.dtype
    glu: tuple[float, float, float | None]  # alpha, beta, limit
    fp8_activations: bool = False
    fp4_activations: str | None = None  # the format
    rounds_weights: bool = False
    input_scales: tuple[float, float] | None = None
    # With 1, errors add up as in the worst case. With 2 they add as independent ones do.
    norm: int = 1

    def rounding(self, size: Tensor) -> Tensor:
        """The most that a rounding to 16 bits changes a value of this magnitude."""
        return unit_roundoff(self.dtype) * size.clamp(min=torch.finfo(self.dtype).smallest_normal)

    def added(self, *errors: Tensor) -> Tensor:
        total: Tensor = torch.stack(errors).pow(self.norm).sum(0) ** (1 / self.norm)
        return total

    def spread_by(self, sizes: Tensor, weights: Tensor) -> Tensor:
        """[T, N]: the terms' sizes in each sum, added up. `weights` is already raised to `norm`."""
        total: Tensor = (sizes**self.norm @ weights.T) ** (1 / self.norm)
        return total


def experts(
    x: Tensor,
    expert: Callable[[int], Expert],
    ids: Tensor,
    weights: Tensor,
    how: Arithmetic,
    x_is_a_fixed_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """The exact output, and how far from it a result may be. A negative id adds nothing.

    `x_is_a_fixed_point` says that no quantiser changes x.
    """
    sums = WeightedSums(x.shape, how)
    for number in torch.unique(ids[ids >= 0]).tolist():
        own, (rows, choice) = expert(number), (ids == number).nonzero().T
        inputs = x[rows]
        error = FP32_STEP * 4 * inputs.abs()
        if not x_is_a_fixed_point:
            error = _quantized(inputs, torch.zeros_like(inputs), 0, how)
        gate_up, error = _linear(inputs, error, own.gate_up, own.gate_up_bias, how)
        h, error = _glu(gate_up, error, how)
        y, error = _linear(h, _quantized(h, error, 1, how), own.down, own.down_bias, how)
        sums.add(rows, weights[rows, choice], y, error)
    return sums.total, sums.bound(ids.shape[1])


class WeightedSums:
    """Over each token's experts. The weight, the product and each partial sum may be 16-bit."""

    def __init__(self, shape: tuple[int, ...], how: Arithmetic) -> None:
        self._how = how
        self.total, self._size, self._error = torch.zeros(3, *shape, dtype=torch.float64)

    def add(self, rows: Tensor, weights: Tensor, y: Tensor, error: Tensor) -> None:
        weights, norm = weights[:, None], self._how.norm
        # A weight may be subnormal in 16 bits.
        error = weights.abs() * error + self._how.rounding(weights.abs()) * (y.abs() + error)
        self.total.index_add_(0, rows, weights * y)
        self._size.index_add_(0, rows, ((weights * y).abs() + error) ** norm)
        self._error.index_add_(0, rows, error**norm)

    def bound(self, chosen: int) -> Tensor:
        """A token with no expert must be exactly 0."""
        how, root = self._how, 1 / self._how.norm
        size = self._size**root
        subnormal = 2 * chosen * how.rounding(torch.zeros_like(size)) + FP32_TINY
        rounding = (chosen + 1) ** root * unit_roundoff(how.dtype) * size + subnormal
        return how.added(self._error**root, rounding).where(size > 0, 0)


def _linear(
    x: Tensor, error: Tensor, weights: Tensor, bias: Tensor | float, how: Arithmetic
) -> tuple[Tensor, Tensor]:
    """The sum may be rounded to 16 bits before the bias is added, and again after."""
    depth, sizes = x.shape[1], weights.abs().pow_(how.norm)
    product, terms = x @ weights.T, how.spread_by(x.abs() + error, sizes)
    share = torch.tensor(
        (depth / 8 + 32) * FP32_STEP + 2 * unit_roundoff(how.dtype) * how.rounds_weights
    )
    if how.fp8_activations:  # a product of 0 costs nothing
        most = torch.minimum(x.count_nonzero(1)[:, None], weights.count_nonzero(1)[None, :])
        instructions = most.clamp(max=math.ceil(depth / 32)).double() ** (1 / how.norm)
        share = share + _SHORT_STEP * (most.clamp(max=32) + 2) * instructions
    error = how.added(how.spread_by(error, sizes), share * terms)
    total = product + bias
    if isinstance(bias, Tensor):
        error = how.added(error, how.rounding(product.abs() + error))
    return total, how.added(error, how.rounding(total.abs() + error))


def _glu(gate_up: Tensor, error: Tensor, how: Arithmetic) -> tuple[Tensor, Tensor]:
    """Each of alpha * gate, the sigmoid, up + beta and the products may be rounded to 16 bits."""
    alpha, beta, limit = *how.glu[:2], how.glu[2] or math.inf
    (gate, up), (gate_error, up_error) = gate_up.chunk(2, 1), error.chunk(2, 1)
    if alpha != 1:
        gate_error = gate_error + how.rounding(gate.abs() + gate_error)
    low, high = (gate - gate_error).clamp(max=limit), (gate + gate_error).clamp(max=limit)
    gate = gate.clamp(max=limit)
    ends = torch.stack([gate, low, high, low.clamp(min=_LOWEST_SILU / alpha).minimum(high)])
    curve = ends * (alpha * ends).sigmoid()
    curve_error, curve = (curve - curve[0]).abs().amax(0), curve[0]
    # A fast exp errs in proportion to its argument.
    sigmoid = (alpha * high).sigmoid()
    sigmoid_error = (8 + 2 * (alpha * gate).abs()) * FP32_STEP * sigmoid + 2 * FP32_TINY
    curve_error += ends.abs().amax(0) * (sigmoid_error + how.rounding(sigmoid))
    curve_error += how.rounding(curve.abs() + curve_error)

    ends = torch.stack([up, up - up_error, up + up_error]).clamp(-limit, limit) + beta
    up, up_error = ends[0], (ends - ends[0]).abs().amax(0)
    if beta:
        up_error += how.rounding(up.abs() + up_error)
    h, error = curve * up, how.added(curve_error * (up.abs() + up_error), curve.abs() * up_error)
    return h, how.added(error, how.rounding(h.abs() + error))


def _quantized(x: Tensor, error: Tensor, which: int, how: Arithmetic) -> Tensor:
    """The error of x, if the kernel may also quantise it. `which` is 0 for x, and 1 for h."""
    size, options = x.abs() + error, [error]
    static = how.input_scales and how.input_scales[which]
    if how.fp8_activations:  # under any scale from the row's largest magnitude, or the static one
        amax = size.amax(1, keepdim=True).clamp(min=_LEAST_FP8_AMAX)
        scale = (2 * amax / _LEAST_FP8_LIMIT).clamp(min=2 * (static or 0))
        rounding = torch.maximum(_E4M3_ROUNDOFF * size, _E4M3_UNDERFLOW * scale)
        options.append(how.added(error, rounding.where(size > 0, 0)))
        if static and not how.fp4_activations:
            options.append(x.abs() - _LEAST_FP8_LIMIT * static)
    if format := how.fp4_activations:  # rounding keeps the order, so the ends are enough
        slack = error + 8 * FP32_STEP * size
        rules = ("up", "nearest") if format == "mxfp4" else ("up",)
        whole = torch.tensor(static, dtype=torch.float64) if format == "nvfp4" else None
        for end in (x.abs() - slack).clamp(min=0), x.abs() + slack:
            for rule in rules:
                scales = Quantizer(format, mxfp4_rule=rule).scales(block_maxima(end, format), whole)
                scales = spread(scales * (1 if whole is None else whole), format, *x.shape)
                for value in x - slack, x + slack:
                    rounded = nearest((value / scales).nan_to_num(0), "e2m1") * scales
                    options.append((rounded - x).abs() + how.rounding(rounded.abs()))
    return torch.stack(options).amax(0)
