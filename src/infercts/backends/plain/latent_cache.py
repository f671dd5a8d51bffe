"""The packed caches of latent keys, as typed views."""

import torch
from torch import Tensor

from infercts.protocol.latent import PACKINGS, ROTARY_SIZE


def fields(cache: Tensor, format: str) -> tuple[Tensor, Tensor, Tensor]:
    """The e4m3fn codes as uint8, the scales and the bf16 columns, each [pages, entries, columns].

    The scales are fp32 in v32, and e8m0 as uint8 in v4.
    """
    (pages, entries, key_bytes), packing = cache.shape, PACKINGS[format]
    quantized, groups = packing.quantized, packing.quantized // packing.group
    if format == "v32":
        codes, scales, rotary = torch.split(cache, [quantized, 4 * groups, 2 * ROTARY_SIZE], -1)
        return codes, scales.view(torch.float32), rotary.view(torch.bfloat16)
    row = quantized + 2 * ROTARY_SIZE
    page = cache.view(pages, entries * key_bytes)
    keys = page[:, : entries * row].view(pages, entries, row)
    scales = page[:, entries * row :].view(pages, entries, key_bytes - row)
    return keys[..., :quantized], scales[..., :groups], keys[..., quantized:].view(torch.bfloat16)


def gather(cache: Tensor, format: str, slots: Tensor) -> Tensor:
    """The keys in those slots, in fp32: [*slots.shape, Dk]."""
    place = slots.long() // cache.shape[1], slots.long() % cache.shape[1]
    if format == "plain":
        raw = cache.view(torch.uint8) if cache.element_size() == 1 else cache
        return raw[place].view(cache.dtype).float()
    codes, scales, rotary = (field[place] for field in fields(cache, format))
    if format == "v4":
        scales = (scales.float() - 127).exp2()
    groups = torch.unflatten(codes.view(torch.float8_e4m3fn).float(), -1, (scales.shape[-1], -1))
    return torch.cat([(groups * scales[..., None]).flatten(-2), rotary.float()], -1)
