"""The packed caches of latent keys, byte by byte. A plain cache needs no codec."""

from typing import NamedTuple

import torch
from torch import Tensor

from reference.formats import FORMATS

KEY_BYTES = {"v32": 656, "v4": 584}


class Fields(NamedTuple):
    """Views of a cache's bytes, each [pages, entries, bytes]. Writing to them writes the cache."""

    codes: Tensor  # e4m3fn: 512 in v32, 448 in v4
    scales: Tensor  # v32: 4 fp32, one for 128 codes; v4: 7 e8m0, one for 64
    rotary: Tensor  # 64 bf16
    pad: Tensor  # v4's one unused byte


def fields(cache: Tensor, format: str) -> Fields:
    """`cache` is uint8 [pages, entries, KEY_BYTES[format]], with each page contiguous."""
    pages, entries, _ = cache.shape
    if format == "v32":
        return Fields(*torch.split(cache, [512, 16, 128, 0], -1))
    keys, scales = torch.split(cache.view(pages, entries * 584), [entries * 576, entries * 8], -1)
    keys, scales = keys.view(pages, entries, 576), scales.view(pages, entries, 8)
    return Fields(keys[..., :448], scales[..., :7], keys[..., 448:], scales[..., 7:])


def scale_values(scales: Tensor, format: str) -> Tensor:
    """From the bytes of `Fields.scales` to float64."""
    if format == "v32":
        return scales.contiguous().view(torch.float32).double()
    return (scales.double() - 127).exp2().masked_fill(scales == 0xFF, torch.nan)


def scale_bytes(scales: Tensor, format: str) -> Tensor:
    """The reverse, for scales that the format holds exactly."""
    if format == "v32":
        return scales.float().contiguous().view(torch.uint8)
    return (scales.double().log2().round() + 127).to(torch.uint8)


def decode(cache: Tensor, format: str) -> Tensor:
    """Every key, exactly: float64 [pages, entries, 576 or 512]."""
    codes, scales, rotary, _ = fields(cache, format)
    scales = scale_values(scales, format)
    groups = FORMATS["e4m3fn"].values()[codes.long()].view(*scales.shape, -1)
    quantized = (groups * scales[..., None]).flatten(-2)
    return torch.cat([quantized, rotary.contiguous().view(torch.bfloat16).double()], -1)
