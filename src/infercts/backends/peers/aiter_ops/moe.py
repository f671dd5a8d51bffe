"""aiter's routers and fused experts, with weights shuffled as vLLM shuffles them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.backends.peers import moe
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Experts, Limit, Quantized, Routing, Scope
from infercts.targets import Target

_FUSED, _SHUFFLE = "aiter.fused_moe.fused_moe", "aiter.ops.shuffle.shuffle_"
_GATING, _GROUPED = "aiter.ops.topk.topk_gating", "aiter.ops.topk.grouped_topk"
_BIASED_GROUPED = "aiter.ops.topk.biased_grouped_topk"
_QUANT_TYPES = {
    "16-bit": "No",
    "fp8-block": "per_1x128",
    "fp8-row": "per_Token",
    "mxfp4": "per_1x32",
}
_COMPILED = Requirement(("aiter.fused_moe", "aiter.ops.topk"), "aiter with its compiled kernels")


def route(
    logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, routing: Routing
) -> None:
    groups = routing.groups, routing.kept_groups, routing.renormalize
    if not len(logits):
        return
    if routing.groups == 1:
        score = routing.score.replace("-", "")
        entry(_GATING)(weights, ids, logits, bias, routing.renormalize, routing.scale, score)
    elif bias is None:
        entry(_GROUPED)(logits, weights, ids, *groups, routing.score == "softmax", routing.scale)
    else:
        entry(_BIASED_GROUPED)(logits, bias, weights, ids, *groups, routing.scale)


def _shuffled(matrices: Tensor | Quantized, is_gated: bool) -> tuple[Tensor, Tensor | None]:
    if isinstance(matrices, Tensor) or matrices.format != "mxfp4":
        return entry(_SHUFFLE + "weight")(moe.values_of(matrices)), moe.scales_of(matrices)
    values = matrices.values.view(torch.float4_e2m1fn_x2)
    scales = entry(_SHUFFLE + "scale_a16w4")(matrices.scales.flatten(0, 1), len(values), is_gated)
    return entry(_SHUFFLE + "weight_a16w4")(values, 16, is_gated), scales


def pack_experts(layer: Experts) -> moe.PackedLayer:
    format, options = getattr(layer.down, "format", "16-bit"), dict[str, Any]()
    if format == "mxfp4":
        layer = moe.padded(layer, 256, 256)
        options = {"bias1": moe.in_fp32(layer.gate_up_bias), "bias2": moe.in_fp32(layer.down_bias)}
        options |= {"gate_mode": "interleave", "swiglu_limit": layer.glu.limit}
    if layer.expert_map is not None:  # its last element stands for a choice that is dropped
        options["expert_mask"] = pad(layer.expert_map >= 0, (0, 1)).int()
    (w1, scales1), (w2, scales2) = _shuffled(layer.gate_up, True), _shuffled(layer.down, False)
    activations = entry("aiter.ActivationType")
    run = partial(
        entry(_FUSED),
        activation=activations.Swiglu if layer.glu.beta else activations.Silu,
        quant_type=getattr(entry("aiter.QuantType"), _QUANT_TYPES[format]),
        w1_scale=scales1,
        w2_scale=scales2,
        **options,
    )
    hidden = layer.down.shape[1]
    return moe.on_padded_rows(hidden, lambda x, ids, weights: run(x, w1, w2, weights, ids))


_UNGROUPED = "groups+sqrt-softplus", "groups+softmax+bias"
ROUTE = Adapter(
    route,
    (_GATING, _GROUPED, _BIASED_GROUPED),
    # Its grouped kernel reads the bias in the logits' type.
    Scope(dtypes=("float32",), without=(*moe.CONTIGUOUS_ONLY, "padding-rows", *_UNGROUPED)),
    requires=_COMPILED,
)


def experts_adapter(target: Target) -> Adapter:
    """Only its MXFP4 kernels take biases and limits."""
    plain = "16-bit", "fp8-block", "fp8-row"
    extras = [f"{x}+{format}" for x in ("bias", "clamped-glu", "gpt-oss-glu") for format in plain]
    scope = Scope(
        dtypes=("bfloat16",),
        formats=(*plain, *["mxfp4"] * (target.fp4_dot == "scaled")),
        sizes={"hidden": Limit(multiple_of=64), "width": Limit(multiple_of=128, when="fp8-block")},
        without=(
            *moe.CONTIGUOUS_ONLY,
            *moe.EVERY_CHOICE_COUNTS,
            "scattered-map",
            "any-glu",
            *extras,
        ),
        roundings=("quantized-activations",),
    )
    return Adapter(moe.experts, (_FUSED,), scope, packer=pack_experts, requires=_COMPILED)
