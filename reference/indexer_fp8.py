"""The indexer's fp8 cache: e4m3 vectors under one fp32 scale each, their pages and their logits."""

from functools import cache

import torch
from torch import Tensor

from reference.formats import FORMATS
from reference.indexer import Interval, in_parts
from reference.rounding import FP32_STEP

# What a writer scales the largest magnitude to, at most. e4m3fnuz itself goes on to 240.
LIMITS = {"e4m3fn": 448, "e4m3fnuz": 224}
_LEAST_MAXIMUM, _SIGN, _TILE = 1e-4, 0x80, 16
# Hopper adds 32 products at a time to its sum, and cuts each to 13 bits below the largest.
# The model is MMA-Sim's: https://arxiv.org/abs/2511.10909
_PRODUCTS_AT_ONCE, _SHORT_STEP = 32, 2.0**-13
_LEAST_VALUE = 2.0**-10


@cache
def _values(fp8: str) -> Tensor:
    return FORMATS[fp8].values()


def decode(codes: Tensor, fp8: str) -> Tensor:
    return _values(fp8)[codes.long()]


def encode(x: Tensor, fp8: str, signed_zero: bool = False) -> Tensor:
    """The nearest code, ties to even. With `signed_zero`, zero is -0 if the type has that."""
    rounded = FORMATS[fp8].nearest(x.contiguous())
    magnitude = torch.bucketize(rounded.abs(), FORMATS[fp8].midpoints())
    is_negative = rounded <= 0 if signed_zero and FORMATS[fp8].has_negative_zero else rounded < 0
    return (magnitude + _SIGN * is_negative).to(torch.uint8)


def scale_bytes(scales: Tensor) -> Tensor:
    """From [..., 1] to [..., 4]."""
    return scales.float().contiguous().view(torch.uint8)


def scale_values(scales: Tensor) -> Tensor:
    return scales.contiguous().view(torch.float32).double()


def dequantize(codes: Tensor, scales: Tensor, fp8: str) -> Tensor:
    return decode(codes, fp8) * scale_values(scales)


def scale_range(x: Interval, fp8: str) -> Interval:
    """The least and the greatest scale [..., 1] that a right writer can give each vector."""
    low, high = x

    def scale(magnitudes: Tensor) -> Tensor:
        largest = magnitudes.amax(-1, keepdim=True).clamp(min=_LEAST_MAXIMUM)
        return (largest / LIMITS[fp8]).log2().ceil().exp2()

    return scale(torch.zeros_like(low).clamp(low, high).abs()), scale(high.maximum(-low))


def code_range(x: Interval, scale: Tensor, fp8: str) -> tuple[Tensor, Tensor]:
    """The codes of the least and the greatest value that each element can get under that scale."""
    low, high = ((end / scale).clamp(-LIMITS[fp8], LIMITS[fp8]) for end in x)
    return encode(low, fp8, signed_zero=True), encode(high, fp8)


def is_between(codes: Tensor, least: Tensor, greatest: Tensor, fp8: str) -> Tensor:
    """-0 counts as less than 0. Where the two ends are one byte, only that byte is between them."""

    def rank(code: Tensor) -> Tensor:
        return torch.where(code < _SIGN, code.int(), _SIGN - 1 - code.int())

    is_number = (codes != _SIGN) | FORMATS[fp8].has_negative_zero
    is_inside = (rank(least) <= rank(codes)) & (rank(codes) <= rank(greatest))
    return (codes == least) | (is_inside & is_number)


def preshuffled_values(codes: Tensor) -> Tensor:
    """[pages, E, D], with each tile of 16 entries interleaved by 16 bytes."""
    pages, _, size = codes.shape
    by_chunk = codes.reshape(pages, -1, _TILE, size // _TILE, _TILE).transpose(2, 3)
    return by_chunk.reshape(codes.shape)


def logits_bound(q: Tensor, weights: Tensor, k: Tensor, scales: Tensor) -> Tensor:
    """How far a kernel can be from the logits of e4m3 values q and k, with k's scales [keys, 1]."""
    heads, size = q.shape[1:]
    short_steps, k_unit = size / _PRODUCTS_AT_ONCE * (_PRODUCTS_AT_ONCE + 2), _unit(k)
    bounds = []
    for part, w in in_parts(q, weights.abs(), len(k)):
        magnitude, dot = part.abs() @ k.abs().T, part @ k.T
        one_sign = (magnitude + dot.abs()) / 2  # no partial sum is larger
        is_cut = one_sign * _SHORT_STEP > _unit(part)[..., None] * k_unit
        error = FP32_STEP * (size * magnitude + (heads + 3) * dot.relu_())
        bounds.append((w[:, None] @ (error + is_cut * short_steps * _SHORT_STEP * one_sign))[:, 0])
    return torch.cat(bounds) * scales.T


def _unit(x: Tensor) -> Tensor:
    """The largest power of two that divides every element of each vector."""
    whole = (x / _LEAST_VALUE).int()
    return (whole & -whole).masked_fill(whole == 0, 2**20).amin(-1).double() * _LEAST_VALUE
