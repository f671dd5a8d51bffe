"""vLLM's K store and Q quantisation: its own kernels for fp8, and aiter's for MXFP4 on gfx950."""

from collections.abc import Iterator

import torch
from torch import Tensor

from infercts.backends.peers.aiter_ops.indexer import MXFP4_MODULES
from infercts.backends.peers.indexer import SCALE_FORMAT, WRITERS_OPT_IN, k_store_with
from infercts.backends.peers.library import Adapter, entry
from infercts.backends.peers.vllm_ops.model_kernels import without_the_model
from infercts.protocol import IndexerQueries, PageLayout, Scope
from infercts.protocol.indexer import Rotary
from infercts.targets import Target

_MXFP4_K = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_indexer_k_store"
_MXFP4_Q = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_indexer_q_quant"
_V4_K = "vllm.models.deepseek_v41.common.ops.indexer_k_store.indexer_k_norm_rope_store"
_V4_Q = "vllm.models.deepseek_v4.common.ops.fused_indexer_q.fused_indexer_q_rope_quant"
# These two also prepare the latent attention's keys and queries. They get stand-ins for those.
_V32_K = "vllm.models.deepseek_v32.common.kernels.fused_norm_rope"
_V32_Q = "vllm.models.deepseek_v32.common.kernels.fused_q"
_COMPILED_K = "vllm._custom_ops.indexer_k_quant_and_cache"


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
    arguments = k, positions, cos_sin, norm_weight, eps, cache, slot_mapping, ratio
    if not layout.fp8:
        entry(_MXFP4_K)(*arguments, use_fp4_cache=True, num_heads=layout.heads)
    elif rotary == "last-pairs":
        entry(_V4_K)(*arguments, use_fp4_cache=False)
    else:
        latent = k[:0], norm_weight, eps, k, norm_weight, eps, k, cos_sin
        entry(_V32_K)(
            positions,
            *latent,
            *(k, norm_weight, norm_bias, eps, cos_sin),
            topk_indices_buffer=positions.new_empty(len(k), 0),
            slot_mapping=slot_mapping,
            indexer_k_cache=cache,
            indexer_cache_shuffled=layout.kind == "preshuffled",
            index_rope_interleave=rotary == "first-pairs",
        )


def indexer_q_quantize(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    weight_scale: float,
    out: IndexerQueries,
    *,
    rotary: Rotary = "last-pairs",
) -> IndexerQueries:
    arguments, scales = (positions, q, cos_sin, weights, weight_scale, 1.0), None
    if out.scales is not None:
        (values, words), scaled = entry(_MXFP4_Q)(*arguments)
        scales = words[..., None].view(torch.uint8)
    elif rotary == "last-pairs":
        values, scaled = entry(_V4_Q)(*arguments)
    else:
        no_heads, unused_scale = q[:, :0], cos_sin.new_empty(1, dtype=torch.float32)
        values, scaled, _ = entry(_V32_Q)(
            *(positions, no_heads, cos_sin, q, cos_sin, no_heads, unused_scale),
            *(weights, weight_scale, 1.0),
            index_rope_interleave=rotary == "first-pairs",
            quantize_mqa=False,
        )
    return IndexerQueries(values=values, scales=scales, weights=scaled)


def adapters(target: Target) -> Iterator[Adapter]:
    """They take unit last strides, heads of 128, and each vendor's own layout."""
    without_the_model("deepseek_v32", "deepseek_v4", "deepseek_v41")
    has_mxfp4 = target.arch == "gfx950" and not MXFP4_MODULES.unmet()
    without = ("odd-strides", *["mxfp4-cache"] * (not has_mxfp4))
    other_layout = "natural" if target.is_amd else "preshuffled"
    yield Adapter(
        indexer_k_store,
        (_V4_K, _V32_K, *[_MXFP4_K] * has_mxfp4),
        Scope(head_sizes=(128,), without=(*without, other_layout), opt_in=WRITERS_OPT_IN),
    )
    yield Adapter(
        indexer_q_quantize,
        (_V4_Q, _V32_Q, *[_MXFP4_Q] * has_mxfp4),
        Scope(head_sizes=(128,), without=without, opt_in=WRITERS_OPT_IN),
    )


def _store_compiled(keys: Tensor, cache: Tensor, slots: Tensor, layout: PageLayout) -> None:
    entry(_COMPILED_K)(keys, cache, slots, keys.shape[1], SCALE_FORMAT)


COMPILED_K_STORE = Adapter(
    k_store_with(_store_compiled),
    (_COMPILED_K,),
    Scope(head_sizes=(128,), without=("mxfp4-cache", "preshuffled"), opt_in=WRITERS_OPT_IN),
)
