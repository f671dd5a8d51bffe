"""The two kernels of vLLM's ROCM_AITER_FA: aiter's paged decode, and its FlashAttention."""

from collections.abc import Callable

import torch
from torch import Tensor

from infercts.backends.peers.attention import last_keys, running_total
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import AttentionBatch, Planning, Scope, Scoring

_DECODE = "aiter.ops.attention.paged_attention_v1"
_PREFILL = "aiter.ops.mha.flash_attn_varlen_func"
_PARTITION = 256  # keys

Launch = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # of q, both caches and out


def pack_kv_cache(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The usual layout, but with equal strides: the decode kernel takes K's for both."""
    return k, v


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> Launch:
    if batch.max_query_len == 1:
        return _plan_decode(q, batch, scoring, planning)
    return _plan_prefill(k_cache.shape[1], batch, scoring, planning)


def _plan_decode(q: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning) -> Launch:
    # Each partition of a head has an output in q's type, and a maximum and a sum in fp32.
    partitions = len(batch.seq_lens) * q.shape[1] * -(-batch.max_seq_len // _PARTITION)
    scratch = planning.workspace([partitions * (q.shape[2] * q.element_size() + 8)], torch.uint8)
    one = planning.workspace([1], torch.float32).fill_(1)

    def launch(q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor) -> None:
        entry(_DECODE)(
            out,
            scratch,
            q,
            k_cache,
            v_cache,
            scale=scoring.scale,
            block_tables=batch.block_table,
            cu_query_lens=batch.query_start_loc,
            context_lens=batch.seq_lens,
            max_context_len=batch.max_seq_len,
            alibi_slopes=None,
            kv_cache_dtype="auto",
            kv_cache_layout="NHD",
            logits_soft_cap=scoring.softcap or 0.0,
            k_scale=one,
            v_scale=one,
            partition_size=_PARTITION,
            sliding_window=scoring.window or 0,
        )

    return launch


def _plan_prefill(
    page_size: int, batch: AttentionBatch, scoring: Scoring, planning: Planning
) -> Launch:
    """FlashAttention reads no pages, so the keys that a query can see are gathered for it."""
    earlier = (scoring.window or batch.max_seq_len) - 1
    longest = min(batch.max_seq_len, batch.max_query_len + earlier)
    counts = torch.minimum(batch.seq_lens, batch.query_start_loc.diff() + earlier)
    slots = last_keys(batch, counts, page_size, len(counts) * longest, planning)
    key_starts = planning.workspace([len(counts) + 1], torch.int32).copy_(running_total(counts))

    def launch(q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor) -> None:
        entry(_PREFILL)(
            q,
            k_cache[slots],
            v_cache[slots],
            cu_seqlens_q=batch.query_start_loc,
            cu_seqlens_k=key_starts,
            max_seqlen_q=batch.max_query_len,
            max_seqlen_k=longest,
            softmax_scale=scoring.scale,
            logits_soft_cap=scoring.softcap or 0.0,
            causal=True,
            window_size=(-1, -1) if scoring.window is None else (scoring.window - 1, 0),
            out=out,
        )

    return launch


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: Launch,
) -> None:
    step(q, k_cache, v_cache, out)


# The decode kernel takes no stride for `out`, q's heads or the block table, and writes a row for a
# request that has none. It has no sinks, and with an fp8 cache it rounds q and the weights to fp8.
_SCOPE = Scope(
    head_sizes=(64, 128, 256),
    page_sizes=(16, 32),
    without=("diffkv", "fp8-cache", "sinks", "strided-io", "odd-strides", "empty-requests"),
    roundings=("16-bit-partials",),
)
ADAPTER = Adapter(paged_attention, (_DECODE, _PREFILL), _SCOPE, plan_attention, pack_kv_cache)
