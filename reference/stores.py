"""The bytes that a store may write for each token."""

import math

import torch
from torch import Tensor

from reference import latent_cache, quantized
from reference.rounding import FP32_STEP

_GROUPS = {"v32": (4, 128), "v4": (7, 64)}
_HIGHEST_FLOOR = 2.0**-13  # of a packed scale
_NEGATIVE_ZERO = 0x80


def fp8_codes(quotients: Tensor, element: str, steps: int = 0) -> list[Tensor]:
    """Each choice of bytes, for a division that errs by so many fp32 roundings."""
    choices = []
    for sign in (-1, 1) if steps else (0,):
        near = quantized.nearest(quotients * (1 + sign * steps * FP32_STEP), element)
        choices.append(quantized.stored(near, element).view(torch.uint8))
    if element == "e4m3fn":  # a zero may have either sign
        choices.append(choices[0].masked_fill(choices[0] == 0, _NEGATIVE_ZERO))
    return choices


def entries(x: Tensor, dtype: torch.dtype, descale: float | None) -> list[Tensor]:
    """Each choice for an unpacked cache of that type. Every element may take any of them."""
    if dtype == x.dtype:
        return [x]
    descale = 1.0 if descale is None else descale
    element, is_exact = str(dtype).removeprefix("torch.float8_"), math.frexp(descale)[0] == 0.5
    choices = fp8_codes(x.double() / descale, element, 0 if is_exact else 4)
    return [codes.view(dtype) for codes in choices]


def packed_fields(x: Tensor, format: str, found: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """The bytes of each choice of codes, of the scales and of the bf16 columns, for x [T, Dk].

    `found` has the bytes of the scales that a writer chose. They stand wherever they are legal.
    """
    count, size = _GROUPS[format]
    groups = x[:, : count * size].double().reshape(-1, count, size)
    amax, theirs = groups.abs().amax(-1), latent_cache.scale_values(found, format)
    rule = quantized.Quantizer("fp8-group", power_of_two=True).scales(amax)
    is_floor = (rule < theirs) & (theirs <= _HIGHEST_FLOOR) & (theirs.frexp().mantissa == 0.5)
    scales = theirs.where(is_floor | ((amax == 0) & theirs.isfinite()), rule)
    quotients = (groups / scales[..., None]).where(groups != 0, 0).flatten(1)
    rotary = x[:, count * size :].contiguous().view(torch.uint8)
    return fp8_codes(quotients, "e4m3fn"), latent_cache.scale_bytes(scales, format), rotary
