"""Matrices in blocks that share a scale: what they mean, and how a quantiser makes them.

All numbers are float64, and leading dimensions, such as that of experts, pass through.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from reference.formats import FORMATS as FLOATS
from reference.rounding import FP32_STEP

# A block's rows and columns, where 0 spans the matrix.
BLOCKS = {
    "fp8-tensor": (0, 0),
    "fp8-row": (1, 0),
    "fp8-group": (1, 128),
    "fp8-block": (128, 128),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
}
_STORED_AS = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz, "e2m1": torch.uint8}
_FLOAT_IN = {dtype: name for name, dtype in _STORED_AS.items()}
_E8M0_BIAS, _LEAST_EXPONENT = 127, -126
_SLACK = 4 * FP32_STEP  # there are several ways to write a division
_FLOORS = {
    0: 2.0**-9,
    128: 1e-10,
}  # that a block's largest magnitude may be raised to, by its width


@cache
def _table(element: str) -> Tensor:
    return FLOATS[element].values()


def largest(element: str) -> float:
    return float(_table(element)[FLOATS[element].finite_codes - 1])


def element_of(format: str, fnuz: bool = False) -> str:
    if format.endswith("fp4"):
        return "e2m1"
    return "e4m3fnuz" if fnuz and format.startswith("fp8") else "e4m3fn"


def nearest(x: Tensor, element: str) -> Tensor:
    """Ties go to the even code, and what is too large saturates."""
    return FLOATS[element].nearest(x.clamp(-largest(element), largest(element)))


def numbers(values: Tensor) -> Tensor:
    """Of stored e4m3, or of bytes that hold two e2m1 each."""
    table, codes = _table(_FLOAT_IN[values.dtype]), values.view(torch.uint8).int()
    if values.dtype == torch.uint8:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    return table.index_select(0, codes.flatten()).view(codes.shape)


def stored(x: Tensor, element: str) -> Tensor:
    """The inverse of `numbers`, for numbers that the type has."""
    kind = FLOATS[element]
    codes = torch.bucketize(x.abs().contiguous(), kind.midpoints()[:-1], out_int32=True)
    codes += kind.sign_bit * (x.signbit() if kind.has_negative_zero else x < 0)
    if element == "e2m1":
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    return codes.to(torch.uint8).view(_STORED_AS[element])


def scale_numbers(scales: Tensor) -> Tensor:
    """Of stored fp32, e4m3, or e8m0 bytes."""
    if scales.dtype == torch.uint8:
        return (scales.double() - _E8M0_BIAS).exp2().masked_fill(scales == 255, torch.nan)
    return scales.double() if scales.dtype == torch.float32 else numbers(scales)


def stored_scales(scales: Tensor, format: str) -> Tensor:
    """The inverse of `scale_numbers`."""
    if format.startswith("mx"):
        return (torch.frexp(scales).exponent - 1 + _E8M0_BIAS).to(torch.uint8)
    return stored(scales, "e4m3fn") if format == "nvfp4" else scales.float()


def spread(per_block: Tensor, format: str, rows: int, columns: int) -> Tensor:
    """For each element of [..., rows, columns], its block's number."""
    for dim, size, side in zip((-2, -1), (rows, columns), BLOCKS[format], strict=True):
        if side > 1:
            per_block = per_block.repeat_interleave(side, dim).narrow(dim, 0, size)
    return per_block.expand(*per_block.shape[:-2], rows, columns)


def block_maxima(x: Tensor, format: str) -> Tensor:
    """Each block's largest magnitude."""
    down, across = (side or size for side, size in zip(BLOCKS[format], x.shape[-2:], strict=True))
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % across, 0, -x.shape[-2] % down))
    blocks = torch.unflatten(torch.unflatten(padded, -1, (-1, across)), -3, (-1, down))
    return blocks.amax((-3, -1))


def _per_matrix(global_scale: Tensor | None) -> Tensor | float:
    return 1.0 if global_scale is None else global_scale.double()[..., None, None]


def dequantize(
    values: Tensor, scales: Tensor, format: str, global_scale: Tensor | None = None
) -> Tensor:
    elements, factors = numbers(values), scale_numbers(scales) * _per_matrix(global_scale)
    return elements.mul_(spread(factors, format, *elements.shape[-2:]))


@dataclass(frozen=True)
class Quantizer:
    format: str
    fnuz: bool = False
    power_of_two: bool = False  # of fp32 scales
    mxfp4_rule: str = "up"  # or "nearest", or "down"
    limit: float | None = None  # the largest magnitude that it uses, if not the type's

    @property
    def element(self) -> str:
        return element_of(self.format, self.fnuz)

    def scales(self, amax: Tensor, global_scale: Tensor | None = None) -> Tensor:
        """The rule alone: with no floor, and for fp32 scales with no rounding."""
        ratio = amax / (self.limit or largest(self.element))
        if self.format == "nvfp4":
            return nearest(ratio / _per_matrix(global_scale), "e4m3fn")
        if self.format == "mxfp4":
            half, exponent = torch.frexp(amax)  # amax is 2 * half * 2^(exponent - 1)
            up = {"up": half > 0.75, "nearest": half >= 0.875, "down": half > 1}[self.mxfp4_rule]
            exponent = exponent - 3 + up.int()
        elif self.format == "mxfp8" or self.power_of_two:
            half, exponent = torch.frexp(ratio)
            exponent = exponent - (half == 0.5).int()
        else:
            return ratio
        return exponent.where(amax > 0, _LEAST_EXPONENT).clamp(min=_LEAST_EXPONENT).double().exp2()

    def quotients(self, x: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Tensor:
        """The elements before they are rounded. Under a scale of 0 they are 0."""
        divisors = spread(scales * _per_matrix(global_scale), self.format, *x.shape[-2:])
        limit = self.limit or largest(self.element)
        return (x / divisors).where(divisors != 0, 0).clamp(-limit, limit)

    def scale_range(
        self, amax: Tensor, global_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The least and the largest scale that a right kernel may give each block."""
        if self.format == "nvfp4":
            low, high = (self.scales(amax * (1 + x), global_scale) for x in (-_SLACK, _SLACK))
        elif self.format.startswith("mx"):
            high = self.scales(amax)
            low = high.where(high > 2.0**_LEAST_EXPONENT, high / 2)
        else:
            slack = 0 if self.power_of_two else _SLACK / 2
            floor = _FLOORS[BLOCKS[self.format][1]] * (448 if self.power_of_two else 1)
            low = self.scales(amax) * (1 - slack)
            high = self.scales(amax.clamp(min=floor)) * (1 + slack)
        return low.where(amax > 0, 0), high.where(amax > 0, torch.finfo(torch.float32).max)

    def value_range(
        self, x: Tensor, scales: Tensor, global_scale: Tensor | None = None, is_given: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The same for each element, under the scales that the kernel gave or was given."""
        quotients = self.quotients(x, scales, global_scale)
        is_exact = torch.frexp(scales * _per_matrix(global_scale)).mantissa == 0.5
        is_exact &= is_given or self.power_of_two or not self.format.startswith("fp8")
        slack = quotients.abs() * spread(_SLACK * ~is_exact, self.format, *x.shape[-2:])
        return nearest(quotients - slack, self.element), nearest(quotients + slack, self.element)

    def __call__(self, x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Stored values and scales."""
        exact = self.scales(block_maxima(x, self.format), global_scale)
        scales = stored_scales(exact, self.format)
        rounded = nearest(self.quotients(x, scale_numbers(scales), global_scale), self.element)
        return stored(rounded, self.element), scales

    def round_trip(self, x: Tensor, global_scale: Tensor | None = None) -> Tensor:
        return dequantize(*self(x, global_scale), self.format, global_scale)
