"""vLLM's per-token steps: those in Triton, and its compiled ones."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from infercts.backends.peers.library import Adapter, entry
from infercts.backends.peers.tokenwise import (
    CONTIGUOUS,
    adapter,
    flat,
    kv_store_through,
    latent_store_through,
    scope,
)
from infercts.backends.peers.vllm_ops.model_kernels import without_the_model
from infercts.protocol import Activation, Gating, Norm, Rotation
from infercts.protocol.moe import Glu

_RELEASE = "vLLM 0.35.0 or 0.36.0"
_KV_STORE = "vllm.v1.attention.ops.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash"
_V4_STORE = "vllm.models.deepseek_v4.common.ops.cache_utils.quantize_and_insert_k_cache"
_GATED_NORM = "vllm.third_party.flash_linear_attention.ops.layernorm_guard.rmsnorm_fn"
_GATE = "vllm.kernels.triton.fused_sigmoid_gate_mul.fused_sigmoid_gate_mul"
_FILTER = "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton"

_OPS = "vllm._custom_ops."  # importing it loads the operators of torch.ops._C
_ROPE, _NORM, _ADD_NORM = _OPS + "rotary_embedding", _OPS + "rms_norm", _OPS + "fused_add_rms_norm"
_CLAMPED, _GPT_OSS = "torch.ops._C.silu_and_mul_with_clamp", "torch.ops._C.swigluoai_and_mul"
_CURVES = {
    "silu": "torch.ops._C.silu_and_mul",
    "gelu": "torch.ops._C.gelu_and_mul",
    "gelu-tanh": "torch.ops._C.gelu_tanh_and_mul",
}


def latent_store(x: Tensor, cache: Tensor, format: str, slot_mapping: Tensor, _: None) -> None:
    """It takes only -1 for padding, which is all that vLLM gives it."""
    entry(_V4_STORE)(x, cache.flatten(1), slot_mapping.clamp(min=-1), cache.shape[1])


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, norm: Norm, gating: Gating
) -> None:
    order = {"norm_before_gate": not gating.gate_first, "activation": gating.function}
    out.copy_(entry(_GATED_NORM)(x, weight, None, z=gate, eps=norm.eps, **order))


def gated_add(x: Tensor, gate: Tensor, addend: None, out: Tensor) -> None:
    out.copy_(entry(_GATE)(x, gate))


def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    if (filtered := entry(_FILTER)(logits, k, p)) is not logits:
        logits.copy_(filtered)


def rope(
    q: Tensor, k: Tensor | None, positions: Tensor, cos_sin: Tensor, rotation: Rotation
) -> None:
    if k is not None and k.shape[1] > q.shape[1]:  # it refuses more heads in its second tensor
        q, k = k, q
    style = not rotation.interleaved, rotation.offset, rotation.inverse
    entry(_ROPE)(positions, q, k, q.shape[2], cos_sin, *style)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, norm: Norm
) -> None:
    if residual is None:
        entry(_NORM)(out, x, weight, norm.eps)
    else:  # it works in place
        entry(_ADD_NORM)(flat(out.copy_(x)), flat(residual), weight, norm.eps)


def gated_activation(x: Tensor, out: Tensor, activation: Activation) -> None:
    glu = activation.glu
    limit = math.inf if glu.limit is None else glu.limit
    if activation.interleaved and glu.beta == 1:
        entry(_GPT_OSS)(out, x, glu.alpha, limit)
        return
    if activation.interleaved:  # only gpt-oss's kernel reads this order
        x = torch.cat([x[:, 0::2], x[:, 1::2]], 1)
    if glu == Glu():
        entry(_CURVES[activation.function])(out, x)
    else:
        entry(_CLAMPED)(out, x, limit, glu.alpha, glu.beta)


def in_triton() -> Iterator[Adapter]:
    without_the_model("deepseek_v4")
    yield kv_store_through(_KV_STORE, _RELEASE)
    yield adapter(latent_store, (_V4_STORE,), scope(*CONTIGUOUS, formats=("v4",)), _RELEASE)
    yield adapter(gated_norm, (_GATED_NORM,), scope(), _RELEASE)
    yield adapter(
        gated_add, (_GATE,), scope("row-gate", "no-gate", "addend", *CONTIGUOUS), _RELEASE
    )
    yield adapter(top_k_top_p, (_FILTER,), scope("odd-strides"), _RELEASE)


# vLLM leaves a norm with an offset or an fp32 weight to torch.compile.
COMPILED = (
    kv_store_through(_OPS + "reshape_and_cache_flash", _RELEASE),
    latent_store_through(_OPS + "concat_and_cache_mla", _RELEASE, "plain", "v32"),
    adapter(rope, (_ROPE,), scope(*CONTIGUOUS), _RELEASE),
    adapter(
        add_rms_norm,
        (_NORM, _ADD_NORM),
        scope("weight-offset", "fp32-weight", *CONTIGUOUS),
        _RELEASE,
    ),
    adapter(
        gated_activation, (*_CURVES.values(), _CLAMPED, _GPT_OSS), scope(*CONTIGUOUS), _RELEASE
    ),
)
