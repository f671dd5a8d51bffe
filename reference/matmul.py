"""The product of two dequantised matrices, and how far a right kernel may be from it."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from reference.quantized import block_maxima, element_of, spread
from reference.rounding import FP32_STEP, after_rounding, unit_roundoff

GROUP = 128  # columns, after which a sum must move to fp32
# One fp8 instruction of Hopper cuts 32 products, the accumulator and their sum to 13 fraction bits.
_INSTRUCTION, _INSTRUCTION_ERROR = 32, 34 * 2.0**-13


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel may do. A format of None is the 16-bit `dtype`."""

    a_format: str | None
    w_format: str | None
    dtype: torch.dtype
    out_dtype: torch.dtype
    roundings: Collection[str] = ()  # that the backend declares
    is_narrow: bool = False  # whether the inputs' sums fit the accumulators of fp8 instructions
    is_requantizable: bool = False  # whether no quantiser changes a
    has_16_bit_weights: bool = False  # whether `dtype` holds each dequantised weight

    @property
    def quantizes_a(self) -> bool:
        is_weight_only = self.w_format and not self.a_format
        return bool(is_weight_only and "quantized-activations" in self.roundings)

    def short_run(self, depth: int) -> int:
        """How many products may meet in an accumulator of 13 fraction bits."""
        if not self.w_format or "fp8" not in self.w_format:
            return 0
        if not (self.a_format or self.quantizes_a):
            return 0
        is_unpromoted = "short-accumulator" in self.roundings
        return depth if is_unpromoted and self.w_format in ("fp8-tensor", "fp8-row") else GROUP


def product(a: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """Float64 [M, K], [N, K] and [N]."""
    return a @ w.mT + (0 if bias is None else bias)


def error_bound(a: Tensor, w: Tensor, bias: Tensor | None, how: Arithmetic) -> Tensor:
    """On each element of the output. docs/matmul.md argues the terms."""
    depth, u = a.shape[-1], unit_roundoff(how.dtype)
    exact, sizes = product(a, w, None), a.abs()
    error = torch.zeros_like(exact)
    if how.quantizes_a and not how.is_requantizable:
        moved = _quantisation_error(sizes, str(how.w_format))
        error, sizes = moved @ w.abs().mT, sizes + moved
    mass = sizes @ w.abs().mT
    error += (depth / 8 + 32) * FP32_STEP * (mass + (0 if bias is None else bias.abs()))
    if not how.is_narrow:
        error += -(-how.short_run(depth) // _INSTRUCTION) * _INSTRUCTION_ERROR * mass
    if how.w_format and "16-bit-weights" in how.roundings and not how.has_16_bit_weights:
        underflow = u * torch.finfo(how.dtype).smallest_normal
        error += 2 * u * mass + underflow * sizes.sum(-1, keepdim=True)
    if "16-bit-partials" in how.roundings:
        groups = zip(torch.split(a, GROUP, -1), torch.split(w, GROUP, -1), strict=True)
        error += u * sum((left @ right.mT).abs() for left, right in groups)
    if bias is None:
        return after_rounding(exact, error, how.out_dtype)
    if "bias-after-rounding" in how.roundings:
        error = after_rounding(exact, error, how.out_dtype)
    return after_rounding(exact + bias, error, how.out_dtype)


def _quantisation_error(sizes: Tensor, format: str) -> Tensor:
    """Of elements of these magnitudes, under any scale rule for the weights' element type."""
    if element_of(format) == "e2m1":
        return spread(block_maxima(sizes, "mxfp4"), "mxfp4", *sizes.shape[-2:]) / 4
    return sizes / 16 + sizes.amax() * 2.0**-17
