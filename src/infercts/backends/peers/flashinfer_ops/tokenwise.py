"""FlashInfer's per-token steps."""

import torch
from torch import Tensor

from infercts.backends.peers.library import entry
from infercts.backends.peers.tokenwise import CONTIGUOUS, adapter, flat, scope
from infercts.protocol import Activation, Norm, Rotation, Unsupported

_RELEASE = "FlashInfer 0.7.6 or later"
_APPEND = "flashinfer.page.append_paged_kv_cache"
_ROPE = "flashinfer.rope.apply_rope_with_cos_sin_cache_inplace"
_TOP_K = "flashinfer.sampling.top_k_mask_logits"
# By the weight's offset: without a residual, and with one.
_NORMS = {
    0.0: ("flashinfer.norm.rmsnorm", "flashinfer.norm.fused_add_rmsnorm"),
    1.0: ("flashinfer.norm.gemma_rmsnorm", "flashinfer.norm.gemma_fused_add_rmsnorm"),
}
_CURVES = {
    "silu": "flashinfer.activation.silu_and_mul",
    "gelu": "flashinfer.activation.gelu_and_mul",
    "gelu-tanh": "flashinfer.activation.gelu_tanh_and_mul",
}


def kv_store(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor, *_: None
) -> None:
    """It takes positions. A slot is one, in a request that owns every page in order."""
    slots, (pages, page_size) = slot_mapping.int(), k_cache.shape[:2]
    table = torch.arange(pages, dtype=torch.int32, device=k.device)
    ends = pages * torch.arange(2, dtype=torch.int32, device=k.device)
    request = table, ends, slots.new_full((1,), page_size)
    entry(_APPEND)(k, v, torch.zeros_like(slots), slots, (k_cache, v_cache), *request)


def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, rotation: Rotation) -> None:
    table = cos_sin.float()  # as engines keep it for this kernel
    entry(_ROPE)(positions, q.flatten(1), k.flatten(1), q.shape[2], table, not rotation.interleaved)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, norm: Norm
) -> None:
    if norm.weight_offset not in _NORMS:
        raise Unsupported(f"a weight's offset must be 0 or 1, not {norm.weight_offset}")
    bare, adding = map(entry, _NORMS[norm.weight_offset])
    if residual is None:
        bare(flat(x), weight, norm.eps, out=flat(out))
    else:  # it works in place
        adding(flat(out.copy_(x)), flat(residual), weight, norm.eps)


def gated_activation(x: Tensor, out: Tensor, activation: Activation) -> None:
    entry(_CURVES[activation.function])(x, out)


def top_k_top_p(logits: Tensor, k: Tensor | None, p: None) -> None:
    """Its top-p draws a token, and gives no mask."""
    if k is not None:
        logits.copy_(entry(_TOP_K)(logits, k))


_STORE_SCOPE = scope(
    *("fp8-cache", "diffkv", "separate-caches", "padding", "odd-strides"),
    head_sizes=(64, 128, 256, 512),
)
_GLUS = "clamped-glu", "gpt-oss-glu", "interleaved"
ADAPTERS = (
    adapter(kv_store, (_APPEND,), _STORE_SCOPE, _RELEASE),
    adapter(rope, (_ROPE,), scope("offset", "inverse", "no-keys", *CONTIGUOUS), _RELEASE),
    adapter(add_rms_norm, _NORMS[0] + _NORMS[1], scope("fp32-weight", *CONTIGUOUS), _RELEASE),
    adapter(
        gated_activation,
        tuple(_CURVES.values()),
        scope(*_GLUS, *CONTIGUOUS, roundings=("fast-tanh",)),
        _RELEASE,
    ),
    adapter(top_k_top_p, (_TOP_K,), scope("top-p", *CONTIGUOUS), _RELEASE),
)
