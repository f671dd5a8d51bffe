"""vLLM's ROCM_ATTN: a Triton kernel for prefill, and a HIP or a Triton kernel for decode."""

import torch
from torch import Tensor

from infercts.backends.peers.attention import last_keys
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import AttentionBatch, Planning, Scope, Scoring

_ATTENTION = "vllm.v1.attention.ops.chunked_prefill_paged_decode.chunked_prefill_paged_decode"
_HIP_DECODE = "torch.ops._rocm_C.paged_attention"
_RUN_BYTES = 16

Step = tuple[Tensor, Tensor, Tensor]  # the new tokens' pages and places, and a descale of 1


def pack_kv_cache(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """K as [pages, Hkv, runs, page size, run length], and V as [pages, Hkv, D, page size]."""
    runs = torch.unflatten(k, 3, (-1, _RUN_BYTES // k.element_size()))
    return runs.permute(0, 2, 3, 1, 4).contiguous(), v.permute(0, 2, 3, 1).contiguous()


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> Step:
    slots = last_keys(batch, batch.query_start_loc.diff(), v_cache.shape[3], len(q), planning)
    return *slots, planning.workspace([1], torch.float32).fill_(1)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: Step,
) -> None:
    pages, places, one = step

    def new_tokens(cache: Tensor, descale: Tensor | None) -> Tensor:
        """[T, Hkv, D]. An engine's prefill gets these beside the cache, in q's type."""
        stored = cache[pages, :, :, places].flatten(2)
        return stored if descale is None else (stored.float() * descale).to(q.dtype)

    entry(_ATTENTION)(
        query=q,
        key=new_tokens(k_cache, scoring.k_descale),
        value=new_tokens(v_cache, scoring.v_descale),
        output=out,
        kv_cache_dtype="auto" if scoring.k_descale is None else "fp8",
        key_cache=k_cache,
        value_cache=v_cache,
        block_table=batch.block_table,
        query_start_loc=batch.query_start_loc,
        seq_lens=batch.seq_lens,
        max_seq_len=batch.max_seq_len,
        max_query_len=batch.max_query_len,
        k_scale=one if scoring.k_descale is None else scoring.k_descale,
        v_scale=one if scoring.v_descale is None else scoring.v_descale,
        sliding_window=scoring.window,
        sm_scale=scoring.scale,
    )


# The launcher has no softcap, and vLLM gives it no sinks. The HIP kernel takes no stride for `out`
# or the block table, is passed over unless the pages are packed, and keeps partitions in q's type.
_SCOPE = Scope(
    head_sizes=(32, 64, 80, 96, 128, 160, 192, 224, 256),
    without=("diffkv", "softcap", "sinks", "strided-cache", "strided-io", "odd-strides"),
    roundings=("16-bit-partials",),
)
ADAPTER = Adapter(paged_attention, (_ATTENTION, _HIP_DECODE), _SCOPE, plan_attention, pack_kv_cache)
