"""MXFP4: groups of 32 e2m1 values under one power-of-two scale, and the pages that hold them."""

import torch
from torch import Tensor

GROUP = 32
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
MIDPOINTS = (MAGNITUDES[:-1] + MAGNITUDES[1:]) / 2
_BIAS, _LEAST_EXPONENT = 127, -126


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Float64 [..., D] to value bytes [..., D/2] and scale bytes [..., D/32]. Zero has no sign."""
    groups = torch.unflatten(x, -1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    exponent = (largest / MAGNITUDES[-1]).log2().ceil().clamp(min=_LEAST_EXPONENT)
    magnitude = (groups.abs() / exponent.exp2()).contiguous()
    down, up = (torch.bucketize(magnitude, MIDPOINTS, right=right) for right in (False, True))
    code = torch.where(down % 2 == 0, down, up)  # the two differ only at a tie
    code = (code + 8 * ((groups < 0) & (code > 0))).flatten(-2)
    values = code[..., 0::2] + 16 * code[..., 1::2]
    return values.to(torch.uint8), (exponent[..., 0] + _BIAS).to(torch.uint8)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    signed = torch.cat([MAGNITUDES, -MAGNITUDES])
    pairs = torch.cartesian_prod(signed, signed).flip(1)  # by byte: the low nibble, then the high
    groups = torch.unflatten(pairs[values.long()].flatten(-2), -1, (-1, GROUP))
    return (groups * (scales.double() - _BIAS).exp2()[..., None]).flatten(-2)


def meaningful_bits(values: Tensor) -> Tensor:
    """All but the signs of zeros."""
    low, high = values % 8 > 0, values // 16 % 8 > 0
    return (0x77 + 0x08 * low + 0x80 * high).to(torch.uint8)


def is_zero_group(values: Tensor) -> Tensor:
    return (torch.unflatten(values, -1, (-1, GROUP // 2)) & 0x77 == 0).all(-1)


def natural_pages(values: Tensor, scales: Tensor) -> Tensor:
    """From [pages, E, D/2] and [pages, E, D/32]: all of a page's values, then all its scales."""
    return torch.cat([values.flatten(1), scales.flatten(1)], 1).view(*values.shape[:2], -1)


def preshuffled_pages(values: Tensor, scales: Tensor, query_heads: int) -> Tensor:
    """The same, with each tile of entries interleaved: values by 16 bytes, scales by lane."""
    pages, entries, groups = scales.shape
    tile = 32 if query_heads >= 32 or groups <= 2 else 16
    lanes = 64 // tile
    by_chunk = values.reshape(pages, -1, tile, groups, 16).transpose(2, 3)
    by_lane = scales.reshape(pages, -1, tile, groups // lanes, lanes).permute(0, 1, 4, 2, 3)
    return natural_pages(by_chunk.reshape(values.shape), by_lane.reshape(pages, entries, groups))
