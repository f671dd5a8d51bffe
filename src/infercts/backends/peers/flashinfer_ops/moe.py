"""FlashInfer's CUTLASS experts, which vLLM runs on SM12.0."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers import moe
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import Experts, Glu, Limit, Quantized, Scope
from infercts.targets import Target

_FUSED = "flashinfer.fused_moe.cutlass_fused_moe"
_INTERLEAVE = "flashinfer.block_scale_interleave"


def _nvfp4_scales(matrices: Quantized, input_scale: Tensor) -> list[Tensor]:
    """What quantises the input, the blocks' scales in tiles, and what multiplies the product."""
    assert matrices.global_scale is not None
    tiled = entry(_INTERLEAVE)(matrices.scales.view(torch.uint8)).view(matrices.scales.shape)
    return [1 / input_scale, tiled.view(torch.int32), matrices.global_scale * input_scale]


def pack_experts(layer: Experts) -> moe.PackedLayer:
    """It takes the up rows first, and a map as a rank among equal ranges."""
    format, options = getattr(layer.down, "format", "16-bit"), dict[str, Any]()
    layer = moe.padded(layer, 1, 128) if format == "nvfp4" else layer
    layer = moe.rearranged(layer, lambda halves: halves.flip(1))
    both, local = (layer.gate_up, layer.down), layer.down.shape[0]
    stored = [moe.values_of(matrices) for matrices in both]
    scales = [matrices.scales for matrices in both if isinstance(matrices, Quantized)]
    if format == "nvfp4":
        assert layer.input_scales is not None
        pairs = zip(both, layer.input_scales, strict=True)
        scales = [x for m, s in pairs if isinstance(m, Quantized) for x in _nvfp4_scales(m, s)]
        stored = [values.view(torch.int64) for values in stored]
    if layer.glu != Glu():
        given = {name: x for name, x in vars(layer.glu).items() if x is not None}
        each = partial(stored[0].new_full, (local,), dtype=torch.float32)
        options = {f"swiglu_{name}": each(value) for name, value in given.items()}
    if layer.expert_map is not None:
        first = int((layer.expert_map == 0).nonzero())
        options |= {"ep_size": len(layer.expert_map) // local, "ep_rank": first // local}

    def run(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        entry(_FUSED)(
            x, ids, weights, *stored, x.dtype, scales, layer.gate_up_bias, layer.down_bias,
            output=out, use_deepseek_fp8_block_scale=format == "fp8-block", **options,
        )  # fmt: skip

    return run


def experts_adapter(target: Target) -> Adapter:
    """Its block-fp8 kernels are Hopper's alone, and its NVFP4 kernels are Blackwell's."""
    quantized = {"sm_9": "fp8-block", "sm_10": "nvfp4", "sm_12": "nvfp4"}.get(target.arch[:-1])
    without = *moe.CONTIGUOUS_ONLY, *moe.EVERY_CHOICE_COUNTS, "scattered-map"
    scope = Scope(
        formats=("16-bit", quantized) if quantized else ("16-bit",),
        sizes={
            "hidden": Limit(multiple_of=128, when=quantized or "nvfp4"),
            "width": Limit(multiple_of=128 if quantized == "fp8-block" else 16),
        },
        without=(*without, "bias+fp8-block"),
        roundings=("quantized-activations",) if quantized == "fp8-block" else ("fp4-activations",),
    )
    return Adapter(moe.experts, (_FUSED, _INTERLEAVE), scope, packer=pack_experts)
