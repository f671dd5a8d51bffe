"""Marlin's weight-only products, on weights that vLLM's own loaders pack."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.backends.peers import matmul as shared
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import Limit, Quantized, Scope

_UTILS = "vllm.model_executor.layers.quantization.utils.marlin_utils"
_PREPARE_FP8, _FP8 = (
    f"{_UTILS}_fp8.prepare_fp8_layer_for_marlin",
    f"{_UTILS}_fp8.apply_fp8_marlin_linear",
)
_PREPARE_FP4, _FP4 = (
    f"{_UTILS}_fp4.prepare_fp4_layer_for_marlin",
    f"{_UTILS}_fp4.apply_fp4_marlin_linear",
)
_PREPARE_MXFP8 = f"{_UTILS}_fp8.prepare_mxfp8_layer_for_marlin"
_MXFP8 = f"{_UTILS}_fp8.apply_mxfp8_marlin_linear"
_PADDED_SIZES, _PERMUTE_BIAS = f"{_UTILS}.marlin_repacked_nk", f"{_UTILS}.marlin_permute_bias"


@dataclass(frozen=True, kw_only=True)
class Packed(Quantized):
    bias_order: Tensor  # the hook sees no bias, so each call permutes its own


def pack_weight(w: Quantized) -> Packed:
    layer: Any = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = w.shape
    layer.weight, layer.weight_scale = w.values, w.scales
    layer.orig_dtype = layer.params_dtype = torch.bfloat16
    if w.format == "fp8-block":
        layer.weight_block_size = [128, 128]
    if w.global_scale is not None:
        layer.weight_global_scale = w.global_scale.view(1)
    if w.format.startswith("fp8"):
        entry(_PREPARE_FP8)(layer, size_k_first=False)
    else:
        entry(_PREPARE_MXFP8 if w.format == "mxfp8" else _PREPARE_FP4)(layer)
    width, _ = entry(_PADDED_SIZES)(layer.weight, num_bits=4 if "fp4" in w.format else 8)
    order = entry(_PERMUTE_BIAS)(torch.arange(width, device=w.values.device))
    whole = None if w.global_scale is None else layer.weight_global_scale.data
    return Packed(layer.weight.data, layer.weight_scale.data, w.format, whole, bias_order=order)


def scaled_matmul(a: Tensor, w: Packed, bias: Tensor | None, out: Tensor) -> Any:
    if bias is not None:
        bias = pad(bias, (0, len(w.bias_order) - len(bias)))[w.bias_order]
    rest = {"workspace": None, "size_n": out.shape[1], "size_k": a.shape[1], "bias": bias}
    if "fp4" in w.format:
        return entry(_FP4)(a, w.values, w.scales, w.global_scale, **rest)
    return entry(_MXFP8 if w.format == "mxfp8" else _FP8)(a, w.values, w.scales, **rest)


# The hook packs scales for one type, since it is not told that of the activations.
ADAPTER = Adapter(
    scaled_matmul,
    (_FP8, _MXFP8, _FP4, _PREPARE_FP8, _PREPARE_MXFP8, _PREPARE_FP4, _PADDED_SIZES, _PERMUTE_BIAS),
    Scope(
        dtypes=("bfloat16",),
        formats=("fp8-block", "fp8-tensor", "fp8-row", "mxfp8", "mxfp4", "nvfp4"),
        sizes=shared.SOME_ROWS | {"k": Limit(multiple_of=128)},
        without=(*shared.DENSE_ONLY, "both-quantized"),
        roundings=("16-bit-weights", "bias-after-rounding"),
    ),
    packer=pack_weight,
)
