"""Writes and reads the indexer's fp8 vectors, each of which has one fp32 scale."""

import torch
from torch import Tensor

from infercts.protocol import PageLayout

_SCALE_BYTES = 4


def dtype_of(layout: PageLayout) -> torch.dtype:
    return torch.float8_e4m3fn if layout.fp8 == "e4m3fn" else torch.float8_e4m3fnuz


def encode(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values, and fp32 scales [..., 1]."""
    limit = 448 if dtype == torch.float8_e4m3fn else 224
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4)
    # In float64, since a device may divide by a constant through its rounded reciprocal.
    scale = ((largest.double() / limit).log2() - 1e-12).ceil().exp2().float()
    return (x / scale).to(dtype), scale


def decode(values: Tensor, scales: Tensor, layout: PageLayout) -> Tensor:
    return values.view(dtype_of(layout)).float() * scales.view(torch.float32)


def offsets(cache: Tensor, layout: PageLayout, entry: Tensor) -> tuple[Tensor, Tensor]:
    """Of each entry's value bytes and scale bytes in its page."""
    entries, size = cache.shape[1], cache.shape[2] - _SCALE_BYTES
    byte, part = (torch.arange(n, device=cache.device) for n in (size, _SCALE_BYTES))
    entry, tile = entry[:, None], layout.tile(size) or 1
    values = entry // tile * tile * size + (byte // 16 * tile + entry % tile) * 16 + byte % 16
    return values, entries * size + entry * _SCALE_BYTES + part
