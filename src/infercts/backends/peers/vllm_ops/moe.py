"""vLLM's experts: its own Triton kernels, OpenAI's triton_kernels, and Marlin."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers import moe
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Experts, Glu, Limit, Quantized, Scope

_MOE = "vllm.model_executor.layers.fused_moe."
_UTILS = "vllm.model_executor.layers.quantization.utils."
_TRITON = _MOE + "experts.triton_moe.TritonExperts"
_OAI = _MOE + "experts.gpt_oss_triton_kernels_moe"
_MARLIN = _MOE + "experts.marlin_moe.fused_marlin_moe"
_SWIZZLE = _UTILS + "mxfp4_utils._swizzle_mxfp4"
_PACK_MXFP4 = _UTILS + "marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin"
_PACK_NVFP4 = _UTILS + "marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin"
_GPT_OSS = Glu(1.702, 1.0, 7.0)
_ALIGNED_EXPERTS = Limit(most=992)  # of moe_align_block_size


def _activation(layer: Experts, interleaves: bool) -> tuple[Experts, Any]:
    """The layer as that activation reads it. gpt-oss has gate and up rows alternately."""
    name = "silu" if layer.glu.alpha == 1 and layer.glu.beta == 0 else "swigluoai_uninterleave"
    if layer.glu == _GPT_OSS and interleaves:
        layer, name = moe.rearranged(layer, lambda halves: halves.transpose(1, 2)), "swigluoai"
    return layer, entry(_MOE + "activation.MoEActivation").from_str(name)


def _all_experts(layer: Experts) -> int:
    return layer.down.shape[0] if layer.expert_map is None else len(layer.expert_map)


def _modular(
    kind: str, layer: Experts, activation: Any, stored: list[Any], **quantization: Any
) -> moe.PackedLayer:
    """One of vLLM's classes of experts, called as its modular kernel calls them on one card."""
    (local, hidden, width), glu, everyone = layer.down.shape, layer.glu, _all_experts(layer)
    quant = entry(_MOE + "config.FusedMoEQuantConfig").make(
        w1_bias=layer.gate_up_bias,
        w2_bias=layer.down_bias,
        gemm1_alpha=glu.alpha,
        gemm1_beta=glu.beta,
        gemm1_clamp_limit=glu.limit,
        **quantization,
    )
    quantize = entry(_MOE + "utils.moe_kernel_quantize_input")
    made: dict[tuple[int, torch.dtype], Any] = {}

    def run(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        tokens, chosen = ids.shape
        if (chosen, x.dtype) not in made:
            config = entry(_MOE + "config.FusedMoEConfig")(
                everyone, chosen, hidden, width, local, everyone, activation, x.device,
                entry(_MOE + "config.RoutingMethodType").Renormalize,
                entry(_MOE + "config.FusedMoEParallelConfig").make_no_parallel(), x.dtype,
            )  # fmt: skip
            made[chosen, x.dtype] = entry(kind)(config, quant)
        own = made[chosen, x.dtype]
        sizes = tokens, 2 * width, hidden, chosen, everyone, local, None, activation
        first, second = (x.new_empty(shape) for shape in own.workspace_shapes(*sizes)[:2])
        values, scales = quantize(
            x, quant.a1_scale, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        own.apply(
            out, values, *stored, weights, ids, activation, everyone, layer.expert_map,
            scales, quant.a2_scale, first, second, None, False,
        )  # fmt: skip

    return run


def _pack_triton(layer: Experts) -> moe.PackedLayer:
    layer, activation = _activation(layer, interleaves=isinstance(layer.down, Tensor))
    up, down, quantization = layer.gate_up, layer.down, dict[str, Any]()
    if isinstance(up, Quantized) and isinstance(down, Quantized):
        quantization = {
            "quant_dtype": up.values.dtype,
            "w1_scale": up.scales,
            "w2_scale": down.scales,
        }
        if up.format == "fp8-block":
            quantization["block_shape"] = [128, 128]
        elif up.format == "fp8-row":
            quantization |= {"per_act_token_quant": True, "per_out_ch_quant": True}
        else:
            quantization |= {"w1_scale": up.scales.flatten(), "w2_scale": down.scales.flatten()}
            if layer.input_scales is not None:
                quantization |= {
                    "a1_scale": layer.input_scales[0],
                    "a2_scale": layer.input_scales[1],
                }
    stored = [moe.values_of(up), moe.values_of(down)]
    return _modular(_TRITON, layer, activation, stored, **quantization)


def _pack_triton_kernels(layer: Experts) -> moe.PackedLayer:
    layer, activation = _activation(moe.padded(layer, 1, 64), interleaves=True)
    layer = replace(
        layer, gate_up_bias=moe.in_fp32(layer.gate_up_bias), down_bias=moe.in_fp32(layer.down_bias)
    )
    stored, quantization = [], dict[str, Any]()
    for name, matrices in ("w1_scale", layer.gate_up), ("w2_scale", layer.down):
        if isinstance(matrices, Tensor):
            stored.append(matrices.mT)
            continue
        values, flex, scales = entry(_SWIZZLE)(matrices.values, matrices.scales)
        context = entry("triton_kernels.matmul_ogs.FlexCtx")(rhs_data=flex)
        precision = entry("triton_kernels.matmul_ogs.PrecisionConfig")
        quantization |= {
            name: precision(weight_scale=scales, flex_ctx=context),
            "weight_dtype": "mxfp4",
        }
        stored.append(values)
    return _modular(_OAI + ".OAITritonExperts", layer, activation, stored, **quantization)


def _pack_marlin(layer: Experts) -> moe.PackedLayer:
    layer, activation = _activation(moe.padded(layer, 256, 128), interleaves=True)
    up, down, biases = layer.gate_up, layer.down, [layer.gate_up_bias, layer.down_bias]
    assert isinstance(up, Quantized) and isinstance(down, Quantized)  # noqa: PT018
    (local, hidden, width), wholes = down.shape, [None, None]
    sizes = {"num_experts": local, "hidden_size": hidden, "intermediate_size_per_partition": width}
    module = SimpleNamespace(params_dtype=torch.bfloat16, **sizes)
    if up.format == "mxfp4":
        parts = up.values, down.values, up.scales, down.scales, *biases
        w1, w2, scales1, scales2, *biases = entry(_PACK_MXFP4)(module, *parts)
    else:
        each = [x for m in (up, down) for x in (m.values, m.scales, m.global_scale)]
        w1, scales1, wholes[0], w2, scales2, wholes[1] = entry(_PACK_NVFP4)(module, *each, True)
    glu = layer.glu
    run = partial(
        entry(_MARLIN),
        quant_type_id=entry("vllm.scalar_type.scalar_types").float4_e2m1f.id,
        global_num_experts=_all_experts(layer),
        expert_map=layer.expert_map,
        activation=activation,
        activation_config=entry(_MOE + "activation.ApplyMoEActivationConfig")(
            glu.limit, glu.alpha, glu.beta
        ),
        global_scale1=wholes[0],
        global_scale2=wholes[1],
        workspace=entry(_UTILS + "marlin_utils.marlin_make_workspace_new")(w1.device, 4),
    )
    return moe.on_padded_rows(
        hidden, lambda x, ids, weights: run(x, w1, w2, *biases, scales1, scales2, weights, ids)
    )


def _adapter(pack: Any, calls: tuple[str, ...], scope: Scope) -> Adapter:
    def pack_experts(layer: Experts) -> Any:
        return pack(layer)

    required = Requirement((calls[0].rpartition(".")[0],), "vLLM 0.35.0 or later")
    return Adapter(moe.experts, calls, scope, packer=pack_experts, requires=required)


# With no expert map, none of them writes the row of a choice that is -1.
_WITHOUT = (*moe.CONTIGUOUS_ONLY, *moe.EVERY_CHOICE_COUNTS)
_WHOLE_BLOCKS = Limit(multiple_of=128, when="fp8-block")
TRITON = _adapter(
    _pack_triton,
    (_TRITON,),
    Scope(
        formats=("16-bit", "fp8-block", "fp8-row", "fp8-tensor"),
        sizes={"experts": _ALIGNED_EXPERTS, "hidden": _WHOLE_BLOCKS, "width": _WHOLE_BLOCKS},
        without=_WITHOUT,
        roundings=("quantized-activations",),
    ),
)
TRITON_KERNELS = _adapter(
    _pack_triton_kernels,
    (_OAI + ".OAITritonExperts", _SWIZZLE),
    Scope(
        dtypes=("bfloat16",),
        formats=("mxfp4", "16-bit"),
        sizes={"hidden": Limit(multiple_of=64), "chosen": Limit(most=32)},
        without=(*_WITHOUT, "swiglu", "clamped-glu", "any-glu"),
    ),
)
MARLIN = _adapter(
    _pack_marlin,
    (_MARLIN, _PACK_MXFP4, _PACK_NVFP4),
    Scope(
        dtypes=("bfloat16",),
        formats=("mxfp4", "nvfp4"),
        sizes={"experts": _ALIGNED_EXPERTS},
        without=(*_WITHOUT, "bias+nvfp4"),  # vLLM packs none, and the kernel would scale it
        roundings=("16-bit-weights",),
    ),
)
