"""vLLM's Triton kernels for latent attention, its two merges, and FlashAttention-3's MLA."""

import torch
from torch import Tensor

from infercts.backends.peers.latent import in_workspace, row_by_row
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import AttentionBatch, Keys, Limit, Planning, Scope, Scoring
from infercts.protocol.latent import ROTARY_SIZE, VALUE_SIZE

_OPS = "vllm.v1.attention.ops"
_DECODE = f"{_OPS}.triton_decode_attention.decode_attention_fwd"
_TRITON_MERGE = f"{_OPS}.triton_merge_attn_states.merge_attn_states"
_COMPILED_MERGE = "vllm._custom_ops.merge_attn_states"
_FLASH = "vllm.vllm_flash_attn.flash_attn_varlen_func"
_FLASH_SCHEDULE = "vllm.vllm_flash_attn.get_scheduler_metadata"
_KEYS_A_SPLIT = 512  # vLLM's rule for the Triton kernel, up to two splits for each compute unit


def _release_with(name: str) -> Requirement:
    return Requirement((name.rpartition(".")[0],), "vLLM 0.35.0 or later")


def triton_dense() -> Adapter:
    """It takes one row a request, so vLLM repeats the block table to verify."""

    def plan_latent(
        q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning
    ) -> list[Tensor]:
        wanted = 1 << (max(batch.max_seq_len // _KEYS_A_SPLIT, 1) - 1).bit_length()
        splits = planning.splits or min(wanted, 2 * planning.target.compute_units)
        shapes = q.shape[:2], (*q.shape[:2], splits, VALUE_SIZE + 1)
        rest = *row_by_row(batch, len(q)), torch.ones(1, device=q.device)
        return [planning.workspace(x, torch.float32) for x in shapes] + in_workspace(
            planning, *rest
        )

    def latent_attention(
        q: Tensor,
        cache: Tensor,
        out: Tensor,
        lse: Tensor | None,
        batch: AttentionBatch,
        scoring: Scoring,
        step: list[Tensor],
    ) -> None:
        spare_lse, scratch, table, lengths, one = step
        keys, descale = cache[:, :, None], one if scoring.k_descale is None else scoring.k_descale
        entry(_DECODE)(
            q, keys, keys[..., :VALUE_SIZE], out, spare_lse if lse is None else lse, table, lengths,
            scratch, scratch.shape[2], scoring.scale, cache.shape[1], k_scale=descale,
            v_scale=descale, is_mla=True,
        )  # fmt: skip

    scope = Scope(sizes={"heads": Limit(least=2)}, without=("prefill", "odd-strides"))
    return Adapter(
        latent_attention, (_DECODE,), scope, plan_latent, requires=_release_with(_DECODE)
    )


def merge(compiled: bool) -> Adapter:
    """Both take one stride for the heads of both parts, and none for their tokens."""
    name = _COMPILED_MERGE if compiled else _TRITON_MERGE

    def merge_attention(
        a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor | None
    ) -> None:
        entry(name)(out, a, a_lse.T, b, b_lse.T, None if lse is None else lse.T)

    scope = Scope(without=("strided-io", "odd-strides"))
    return Adapter(merge_attention, (name,), scope, requires=_release_with(name))


def _flash(q: Tensor, cache: Tensor, out: Tensor, lse: Tensor | None, **rest: object) -> None:
    """The rotary columns are its query and key, and the others a second query and the value."""
    keys = cache[:, :, None]
    results = entry(_FLASH)(
        q=q[..., VALUE_SIZE:], k=keys[..., VALUE_SIZE:], v=keys[..., :VALUE_SIZE],
        q_v=q[..., :VALUE_SIZE], out=out, causal=True, return_softmax_lse=lse is not None,
        fa_version=3, **rest,
    )  # fmt: skip
    if lse is not None:
        lse.copy_(empty_as_minus_infinity(results[1].T))


def empty_as_minus_infinity(lse: Tensor) -> Tensor:
    """FlashAttention and FlashMLA mark a row with no key by +inf."""
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def flash_dense() -> Adapter:
    def plan_latent(
        q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning
    ) -> tuple[int, Tensor]:
        """vLLM makes one schedule for all layers. 0 splits leave their count to FlashAttention."""
        splits = planning.splits or 0
        schedule = entry(_FLASH_SCHEDULE)(
            batch_size=len(batch.seq_lens), max_seqlen_q=batch.max_query_len,
            max_seqlen_k=batch.max_seq_len, num_heads_q=q.shape[1], num_heads_kv=1,
            headdim=ROTARY_SIZE, headdim_v=VALUE_SIZE, qkv_dtype=q.dtype, page_size=cache.shape[1],
            cache_seqlens=batch.seq_lens, cu_seqlens_q=batch.query_start_loc, causal=True,
            num_splits=splits,
        )  # fmt: skip
        return splits, in_workspace(planning, schedule)[0]

    def latent_attention(
        q: Tensor,
        cache: Tensor,
        out: Tensor,
        lse: Tensor | None,
        batch: AttentionBatch,
        scoring: Scoring,
        step: tuple[int, Tensor],
    ) -> None:
        splits, schedule = step
        _flash(
            q, cache, out, lse, cu_seqlens_q=batch.query_start_loc, seqused_k=batch.seq_lens,
            max_seqlen_q=batch.max_query_len, max_seqlen_k=batch.max_seq_len,
            block_table=batch.block_table, softmax_scale=scoring.scale, num_splits=splits,
            scheduler_metadata=schedule,
        )  # fmt: skip

    scope = Scope(head_sizes=(576,), without=("fp8-cache", "odd-strides"))
    return Adapter(latent_attention, (_FLASH, _FLASH_SCHEDULE), scope, plan_latent)


def flash_sparse() -> Adapter:
    """Each row is a request, and its slots are pages of one key in a contiguous cache."""

    def sparse_attention(
        q: Tensor,
        sources: list[Keys],
        out: Tensor,
        lse: Tensor | None,
        scoring: Scoring,
        step: None,
    ) -> None:
        (keys,), starts = sources, torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        _flash(
            q, keys.cache.view(-1, 1, q.shape[2]), out, lse, cu_seqlens_q=starts, max_seqlen_q=1,
            seqused_k=keys.lengths, max_seqlen_k=keys.slots.shape[1], block_table=keys.slots,
            softmax_scale=scoring.scale,
        )  # fmt: skip

    without = "fp8-cache", "any-scales", "two-sources", "holes", "sinks"
    scope = Scope(
        head_sizes=(576,), formats=("plain",), without=(*without, "strided-cache", "odd-strides")
    )
    return Adapter(sparse_attention, (_FLASH,), scope)
