"""FlashInfer's fp8 product; and with FP4 units, its block-scaled products and quantisers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers import matmul as shared
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import Limit, Quantized, Scope
from infercts.targets import Target

_FP8, _MXFP8, _FP4 = (f"flashinfer.{name}" for name in ("bmm_fp8", "mm_mxfp8", "mm_fp4"))
_SWIZZLE = "flashinfer.block_scale_interleave"
_QUANTIZE_MXFP8, _QUANTIZE_FP4 = "flashinfer.mxfp8_quantize", "flashinfer.fp4_quantize"


def pack_weight(w: Quantized) -> Quantized:
    if w.format == "fp8-tensor":
        return w
    flat = entry(_SWIZZLE)(w.scales.view(torch.uint8))
    columns = w.scales.shape[1] + -w.scales.shape[1] % 4
    return replace(w, scales=flat if w.format == "mxfp8" else flat.view(-1, columns))


def pack_activation(a: Quantized) -> Quantized:
    return pack_weight(a)


def scaled_matmul(a: Quantized, w: Quantized, bias: Tensor | None, out: Tensor) -> Any:
    left, right = a.values, w.values.T
    if w.format == "fp8-tensor":
        entry(_FP8)(left[None], right[None], a.scales, w.scales, out.dtype, out[None], "auto")
    elif w.format == "mxfp8":
        entry(_MXFP8)(left, right, a.scales, w.scales, out, out.dtype)
    else:
        is_nv, whole = w.format == "nvfp4", shared.both_global_scales(a, w)
        block = {"block_size": 16 if is_nv else 32, "use_nvfp4": is_nv}
        entry(_FP4)(left, right, a.scales, w.scales.T, whole, out.dtype, out, **block)
    return shared.biased(out, bias)


def quantize(x: Tensor, out: Quantized) -> None:
    if out.format == "mxfp8":
        shared.fill(out, *entry(_QUANTIZE_MXFP8)(x, is_sf_swizzled_layout=False))
        return
    is_mx, whole = out.format == "mxfp4", shared.inverse_global_scale(out)
    results = entry(_QUANTIZE_FP4)(
        x, whole, 32 if is_mx else 16, is_mx, is_sf_swizzled_layout=False
    )
    shared.fill(out, *results)


def adapters(target: Target) -> list[Adapter]:
    blocks = ("nvfp4", "mxfp4", "mxfp8") * shared.has_fp4(target)
    sizes = {"n": Limit(least=128, multiple_of=32), "k": Limit(multiple_of=128)}
    product = Adapter(
        scaled_matmul,
        (_FP8,) + (_FP4, _MXFP8, _SWIZZLE) * bool(blocks),
        Scope(
            formats=("fp8-tensor", *blocks),
            sizes=shared.SOME_ROWS | sizes,
            without=(*shared.DENSE_ONLY, "weight-only"),
            roundings=("short-accumulator", "bias-after-rounding"),
        ),
        packer=pack_weight,
        more_hooks=(pack_activation,),
    )
    scope = Scope(formats=blocks, sizes=shared.SOME_ROWS, without=("strided-io", "odd-strides"))
    return [product] + [Adapter(quantize, (_QUANTIZE_FP4, _QUANTIZE_MXFP8), scope)] * bool(blocks)
