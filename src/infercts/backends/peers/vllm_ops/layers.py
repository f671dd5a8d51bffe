"""vLLM's MXFP4 indexer layers for gfx950."""

from typing import Any

from torch import Tensor

from infercts.backends.peers.aiter_ops.indexer import MXFP4_MODULES
from infercts.backends.peers.library import Adapter, entry
from infercts.backends.peers.vllm_ops.layer_plan import layer_width, plan_indexer
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Scope, Selection

_DENSE = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_sparse_attn_indexer"
_CONSUMER = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer.rocm_mxfp4_sparse_mqa_indexer"
_LAYER = "indexer"  # the name under which a layer looks its metadata up


def indexer_layer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    selection: Selection,
    role: str,
    step: Any,
) -> None:
    if not len(batch.ends):  # vLLM never runs an empty step
        return
    arguments = {
        "hidden_states": queries.weights,  # only its row count is read
        "k_cache_prefix": _LAYER,
        "kv_cache": cache,
        "q_values": queries.values,
        "q_scale": queries.scales,
        "weights": queries.weights,
        "topk_tokens": selection.k,
        "head_dim": 2 * queries.values.shape[2],
        "max_model_len": layer_width(batch),
        "topk_indices_buffer": out,
        "compress_ratio": batch.ratio,
    }
    pool = {"candidate_blocks": selection.candidates, "candidate_block_size": selection.block}
    context = entry("vllm.forward_context.ForwardContext")({}, {_LAYER: step}, {})
    with entry("vllm.forward_context.override_forward_context")(context):
        if role == "dense" or selection.candidates is None:
            entry(_DENSE)(**arguments)
        elif role == "source":
            _forget_candidates(step)
            entry(_DENSE)(**arguments, **pool, candidate_write=True)
        else:
            columns = selection.candidates.shape[1] * selection.block
            entry(_CONSUMER)(**arguments, **pool, num_candidate_cols=columns)


def _forget_candidates(step: Any) -> None:
    """vLLM's models have one source, so its first consumer resolves the candidates for good."""
    step.decode_gather = None
    for launch in step.gather_launches:
        launch.pool = None


# aiter's logits assert that a row's heads are packed, and are a power of two.
_WITHOUT = "natural", "other-head-counts", "strided-io", "odd-strides"
ADAPTER = Adapter(
    indexer_layer,
    (_DENSE, _CONSUMER),
    Scope(page_sizes=(64, 128), without=_WITHOUT),
    plan_indexer,
    requires=MXFP4_MODULES,
)
