"""vLLM's MXFP4 K store and Q quantisation for gfx950."""

import torch
from torch import Tensor

from infercts.backends.peers.aiter_ops.indexer import MXFP4_MODULES
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import IndexerQueries, PageLayout, Scope

_K_STORE = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_indexer_k_store"
_Q_QUANT = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_indexer_q_quant"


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
) -> None:
    arguments = k, positions, cos_sin, norm_weight, eps, cache, slot_mapping, ratio
    entry(_K_STORE)(*arguments, use_fp4_cache=True, num_heads=layout.heads)


def indexer_q_quantize(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    weight_scale: float,
    out: IndexerQueries,
) -> IndexerQueries:
    (values, scales), scaled = entry(_Q_QUANT)(positions, q, cos_sin, weights, weight_scale, 1.0)
    return IndexerQueries(values=values, scales=scales[..., None].view(torch.uint8), weights=scaled)


K_STORE = Adapter(
    indexer_k_store, (_K_STORE,), Scope(without=("natural", "odd-strides")), requires=MXFP4_MODULES
)
# It returns a head's scales as one int32.
Q_QUANTIZE = Adapter(
    indexer_q_quantize,
    (_Q_QUANT,),
    Scope(head_sizes=(128,), without=("odd-strides",)),
    requires=MXFP4_MODULES,
)
