"""Writes and reads MXFP4, on its own and in pages."""

import torch
from torch import Tensor

from infercts.protocol import PageLayout


def encode(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = torch.unflatten(x.float(), -1, (x.shape[-1] // 32, 32))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=6 * 2.0**-126)
    fraction, exponent = torch.frexp(largest)
    exponent = exponent - 3 + (fraction > 0.75)
    size = groups.abs() * _power_of_two(-exponent)
    # Steps of a half below 2, of one below 4, and of two beyond. round() takes ties to even.
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    code = torch.where(size < 2, (2 * size).round(), coarse).to(torch.uint8)
    code = (code | groups.signbit().to(torch.uint8) << 3).flatten(-2)
    return code[..., ::2] | code[..., 1::2] << 4, (exponent[..., 0] + 127).to(torch.uint8)


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent.int() + 127 << 23).view(torch.float32)


def decode(values: Tensor, scales: Tensor) -> Tensor:
    code = torch.stack([values & 15, values >> 4], -1).flatten(-2).short()
    half = (code & 7) << 9 | (code & 8) << 12  # as fp16, the value over 2^14
    groups = torch.unflatten(half.view(torch.float16).float() * 2**14, -1, (scales.shape[-1], 32))
    return (groups * _power_of_two(scales.int() - 127)[..., None]).flatten(-2)


def offsets(cache: Tensor, layout: PageLayout, entry: Tensor) -> tuple[Tensor, Tensor]:
    """Of each entry's value bytes and scale bytes in its page."""
    entries, groups = cache.shape[1], cache.shape[2] // 17
    byte, group = (torch.arange(n, device=cache.device) for n in (16 * groups, groups))
    entry, tile = entry[:, None], layout.tile(32 * groups)
    if tile is None:
        return entry * 16 * groups + byte, (entries * 16 + entry) * groups + group
    first, place, lanes = entry // tile * tile, entry % tile, 64 // tile
    values = (first * groups + byte // 16 * tile + place) * 16 + byte % 16
    scales = first * groups + (group % lanes * tile + place) * (groups // lanes) + group // lanes
    return values, entries * 16 * groups + scales


def mxfp4_quantize(x: Tensor, values: Tensor, scales: Tensor) -> None:
    values[...], scales[...] = encode(x)
