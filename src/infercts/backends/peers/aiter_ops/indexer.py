"""aiter's MXFP4 K store, Q quantisation and paged logits."""

import torch
from torch import Tensor

from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Planning, Scope, Selection

_K_STORE = "aiter.ops.triton.fusions.k_norm_rope_mxfp4_cache.k_norm_rope_mxfp4_cache"
_Q_QUANT = "aiter.ops.triton.rope.q_rope_mxfp4_quant.q_rope_mxfp4_quant"
_LOGITS = "aiter.ops.triton.attention.pa_mqa_logits_mxfp4.paged_mxfp4_mqa_logits"
_CHUNK_BYTES, _WAVE_LANES = 16, 64
MXFP4_MODULES = Requirement(
    tuple(name.rpartition(".")[0] for name in (_K_STORE, _Q_QUANT, _LOGITS)),
    "an aiter newer than v0.1.20.post1, such as commit 4b44df60",
)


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
    tile = layout.tile(k.shape[1])
    shuffle = (tile, _CHUNK_BYTES, _WAVE_LANES // tile) if tile else None
    entry(_K_STORE)(k, positions, cos_sin, norm_weight, eps, cache, slot_mapping, ratio, shuffle)


def indexer_q_quantize(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    weight_scale: float,
    out: IndexerQueries,
) -> IndexerQueries:
    values, scales, scaled = entry(_Q_QUANT)(q, positions, cos_sin, weights, weight_scale)
    return IndexerQueries(values=values, scales=scales, weights=scaled)


def plan_indexer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
    selection: Selection | None,
    planning: Planning,
) -> Tensor:
    """Each request's context, in entries."""
    contexts = planning.workspace(batch.seq_lens.shape, torch.int32)
    return torch.floor_divide(batch.seq_lens, batch.ratio, out=contexts)


def indexer_logits(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    step: Tensor,
) -> None:
    entry(_LOGITS)(
        queries.values,
        queries.scales,
        cache.unsqueeze(2),
        queries.weights,
        context_lens=step,
        block_table=batch.block_table,
        max_model_len=out.shape[1],
        out_logits=out,
        clean_logits=False,
        preshuffle=layout.kind == "preshuffled",
        row_ends=batch.ends,
        query_start_loc=batch.query_start_loc,
    )


# Each launcher checks for unit last strides. That of the logits also asserts that a row's heads
# are packed, and are a power of two.
_SCOPE = Scope(without=("odd-strides",))
K_STORE = Adapter(indexer_k_store, (_K_STORE,), _SCOPE, requires=MXFP4_MODULES)
Q_QUANTIZE = Adapter(indexer_q_quantize, (_Q_QUANT,), _SCOPE, requires=MXFP4_MODULES)
LOGITS = Adapter(
    indexer_logits,
    (_LOGITS,),
    Scope(without=("odd-strides", "strided-io", "other-head-counts")),
    plan_indexer,
    requires=MXFP4_MODULES,
)
