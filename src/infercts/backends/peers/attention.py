"""The attention arguments that FlashAttention named, and that vLLM and aiter kept."""

from typing import Any

from torch import Tensor

from infercts.protocol import AttentionBatch, Scoring


def varlen_arguments(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
) -> dict[str, Any]:
    return {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "out": out,
        "cu_seqlens_q": batch.query_start_loc,
        "max_seqlen_q": batch.max_query_len,
        "seqused_k": batch.seq_lens,
        "block_table": batch.block_table,
        "softmax_scale": scoring.scale,
        "causal": True,
        "window_size": (-1, -1) if scoring.window is None else (scoring.window - 1, 0),
        "softcap": scoring.softcap or 0.0,
        "q_descale": None,
        "k_descale": scoring.k_descale,
        "v_descale": scoring.v_descale,
    }
