"""vLLM's Triton attention: the standard kernel, and DiffKV's where K and V differ in width."""

from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.attention import FP8_DOTS, varlen_arguments
from infercts.backends.peers.chunks import with_chunks
from infercts.backends.peers.library import Adapter, entry
from infercts.kernels.attention.plan import most_requests_with_64_segments
from infercts.protocol import AttentionBatch, Planning, Scope, Scoring

_STANDARD = "vllm.v1.attention.ops.triton_unified_attention.unified_attention"
_DIFFKV = "vllm.v1.attention.ops.triton_unified_attention_diffkv.unified_attention_diffkv"
_QUANT_MODE = "vllm.v1.kv_cache_interface.KVQuantMode"
_LONGEST_SPLIT_QUERY = 16  # DiffKV's; the standard launcher stops at 8
_FULL_GRID = 128  # programs; vLLM does not split a step that has more


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> dict[str, Any]:
    """The split scratch, as keywords. With it, the launcher still chooses between 2D and 3D."""
    (tokens, heads, _), (kv_heads, v_size) = q.shape, v_cache.shape[2:]
    requests, target = len(batch.seq_lens), planning.target
    if planning.splits is None:  # what vLLM's metadata builder would give
        has_room = requests <= most_requests_with_64_segments(target, kv_heads)
        segments, threshold = 64 if has_room else 16, _FULL_GRID // kv_heads
    else:
        segments, threshold = _power_of_two(planning.splits), requests * _LONGEST_SPLIT_QUERY
    if segments == 1 or requests > threshold or batch.max_query_len > _LONGEST_SPLIT_QUERY:
        return {}
    shape = tokens, heads, segments
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": planning.workspace((*shape, _power_of_two(v_size)), torch.float32),
        "softmax_segm_max": planning.workspace(shape, torch.float32),
        "softmax_segm_expsum": planning.workspace(shape, torch.float32),
    }


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: dict[str, Any],
) -> None:
    arguments = varlen_arguments(q, k_cache, v_cache, out, batch, scoring) | step
    if k_cache.shape[3] != v_cache.shape[3]:
        entry(_DIFFKV)(**arguments, sinks=scoring.sinks)
        return
    if scoring.k_descale is not None:  # else the descales are ignored
        arguments["kv_quant_mode"] = entry(_QUANT_MODE).FP8_PER_TENSOR
    entry(_STANDARD)(**arguments, sinks=scoring.sinks, max_seqlen_k=batch.max_seq_len)


# The launchers take no stride for a head's elements, nor for the small tensors.
_SCOPE = Scope(without=("odd-strides",), opt_in=("fp8-queries",), roundings=FP8_DOTS)
ADAPTER = with_chunks(Adapter(paged_attention, (_STANDARD, _DIFFKV), _SCOPE, plan_attention))
