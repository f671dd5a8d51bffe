"""Chunked attention on kernels that have none, in the way that vLLM serves Llama 4.

Each chunk that holds new tokens becomes a request of its own, with that chunk's pages.
"""

from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from infercts.backends.peers.attention import running_total
from infercts.backends.peers.library import Adapter
from infercts.protocol import AttentionBatch, Planning, Scoring

_Step = tuple[AttentionBatch | None, Any]  # the chunks as requests, and the kernel's own plan


def chunks_as_requests(
    batch: AttentionBatch, chunk: int, page_size: int, planning: Planning
) -> AttentionBatch:
    """Every request gets as many as the longest query can touch, so a graph's shapes stay fixed."""
    table, ends = batch.block_table, batch.seq_lens[:, None]
    cached = ends - batch.query_start_loc.diff()[:, None]
    most_touched = 1 + -(-max(batch.max_query_len - 1, 0) // chunk)
    first = (cached // chunk + torch.arange(most_touched, device=table.device)) * chunk
    end = ends.minimum(first + chunk)
    new_tokens = (end - cached.maximum(first)).clamp(min=0)
    pages = torch.arange(min(chunk // page_size, table.shape[1]), device=table.device)
    columns = (first[..., None] // page_size + pages).clamp(max=table.shape[1] - 1)
    tensors = (
        running_total(new_tokens.flatten()),
        ((end - first) * (new_tokens > 0)).flatten(),
        table.gather(1, columns.flatten(1)).view(-1, len(pages)),
    )
    starts, lengths, table = (planning.workspace(x.shape, torch.int32).copy_(x) for x in tensors)
    longest = min(batch.max_query_len, chunk), min(batch.max_seq_len, chunk)
    return AttentionBatch(starts, lengths, table, *longest)


def with_chunks(adapter: Adapter) -> Adapter:
    """For a kernel whose caches are [pages, page size, Hkv, D]."""

    def plan_attention(
        q: Tensor, k: Tensor, v: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning
    ) -> _Step:
        chunks = None
        if scoring.chunk:
            chunks = chunks_as_requests(batch, scoring.chunk, k.shape[1], planning)
        planner = adapter.planner
        return chunks, planner(q, k, v, chunks or batch, scoring, planning) if planner else None

    def paged_attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        batch: AttentionBatch,
        scoring: Scoring,
        step: _Step,
    ) -> None:
        chunks, plan = step
        adapter.function(q, k, v, out, chunks or batch, scoring, plan)

    scope = structs.replace(adapter.scope, opt_in=(*adapter.scope.opt_in, "chunk"))
    return replace(adapter, function=paged_attention, planner=plan_attention, scope=scope)
