"""The indexer's K store and Q quantisation, for either cache."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from infercts.backends.plain import indexer_fp8, mxfp4
from infercts.protocol import IndexerQueries, PageLayout
from infercts.protocol.indexer import Rotary


def rotate(x: Tensor, cos_sin: Tensor, rotary: Rotary) -> Tensor:
    """In fp32."""
    x, width = x.to(torch.float32, copy=True), cos_sin.shape[-1]
    turning = x[..., x.shape[-1] - width :] if rotary == "last-pairs" else x[..., :width]
    a, b = (
        turning.chunk(2, -1)
        if rotary == "first-halves"
        else (turning[..., ::2], turning[..., 1::2])
    )
    turned = torch.complex(a, b) * torch.complex(*cos_sin.float().chunk(2, -1))
    a[...], b[...] = turned.real, turned.imag
    return x


def normalize(k: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """In fp32."""
    if bias is None:
        return rms_norm(k.float(), k.shape[1:], weight.float(), eps)
    return layer_norm(k.float(), k.shape[1:], weight.float(), bias.float(), eps)


def offsets(cache: Tensor, layout: PageLayout, entry: Tensor) -> tuple[Tensor, Tensor]:
    return (indexer_fp8.offsets if layout.fp8 else mxfp4.offsets)(cache, layout, entry)


def indexer_q_quantize(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    weight_scale: float,
    out: IndexerQueries,
    *,
    rotary: Rotary = "last-pairs",
) -> None:
    turned = rotate(q, cos_sin[positions, None], rotary)
    out.weights.copy_(weights.float() * weight_scale)
    if out.scales is None:
        out.values[...], scales = indexer_fp8.encode(turned, out.values.dtype)
        out.weights.mul_(scales[..., 0])
    else:
        mxfp4.mxfp4_quantize(turned.bfloat16(), out.values, out.scales)


def indexer_k_store(
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm_weight: Tensor,
    eps: float,
    cache: Tensor,
    layout: PageLayout,
    slot_mapping: Tensor,
    ratio: int,
    *,
    rotary: Rotary = "last-pairs",
    norm_bias: Tensor | None = None,
) -> None:
    stored = (slot_mapping >= 0) & (positions % ratio == ratio - 1)
    normal = normalize(k[stored], norm_weight, norm_bias, eps)
    table = cos_sin[positions[stored] // ratio * ratio]
    if layout.fp8:
        parts = indexer_fp8.encode(rotate(normal, table, rotary), indexer_fp8.dtype_of(layout))
    else:
        parts = mxfp4.encode(rotate(normal.bfloat16(), table, rotary).bfloat16())
    slots, entries = slot_mapping[stored], cache.shape[1]
    for at, part in zip(offsets(cache, layout, slots % entries), parts, strict=True):
        cache.flatten(1)[slots[:, None] // entries, at] = part.view(torch.uint8)
