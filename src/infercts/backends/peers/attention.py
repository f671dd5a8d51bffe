"""What the adapters of paged attention have in common."""

from typing import Any

import torch
from torch import Tensor

from infercts.protocol import AttentionBatch, Planning, Scoring

FP8_DOTS = "fp8-weights", "short-accumulator"  # the roundings of a kernel that multiplies in fp8


def varlen_arguments(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
) -> dict[str, Any]:
    """The arguments that FlashAttention named, and that vLLM and aiter kept."""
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
        "q_descale": scoring.q_descale,
        "k_descale": scoring.k_descale,
        "v_descale": scoring.v_descale,
    }


def running_total(counts: Tensor) -> Tensor:
    """From 0, in int32."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def last_keys(
    batch: AttentionBatch, counts: Tensor, page_size: int, capacity: int, planning: Planning
) -> tuple[Tensor, Tensor]:
    """Where each request's last `counts` keys lie: their pages, and their places in those.

    Both are padded to `capacity` with page 0, and are in the workspace, for a graph to read.
    """
    request = torch.repeat_interleave(counts)
    from_end = running_total(counts)[1:][request] - torch.arange(len(request), device=counts.device)
    position = batch.seq_lens[request] - from_end
    pages, places = planning.workspace((2, capacity), torch.int64).zero_()
    pages[: len(request)] = batch.block_table[request, position // page_size]
    places[: len(request)] = position % page_size
    return pages, places
