"""DeepGEMM's fp8 logits, as vLLM calls them: in place for decodes, and on gathered keys else."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.backends.peers.indexer import kept, owners
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import (
    IndexerBatch,
    IndexerQueries,
    Limit,
    PageLayout,
    Planning,
    Scope,
    Selection,
)

_MODULE = "vllm.utils.deep_gemm"
_PAGED, _GATHERED = f"{_MODULE}.fp8_fp4_paged_mqa_logits", f"{_MODULE}.fp8_fp4_mqa_logits"
_GATHER = "vllm._custom_ops.cp_gather_indexer_k_quant_cache"


@dataclass(frozen=True)
class _Decodes:
    rows: slice
    ends: Tensor  # [requests, rows of each]; a row is a request of its own unless all are alike
    table: Tensor
    schedule: Tensor


@dataclass(frozen=True)
class _Prefills:
    rows: slice
    table: Tensor
    key_starts: Tensor  # of each request among the gathered keys
    firsts: Tensor  # and the keys that each row sees there
    ends: Tensor
    keys: Tensor
    scales: Tensor


def plan_indexer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
    selection: Selection | None,
    planning: Planning,
) -> list[_Decodes | _Prefills]:
    if batch.max_seq_len < batch.ratio:
        return []
    starts = batch.query_start_loc.tolist()
    cut = len(batch.ends) if batch.num_decodes == len(starts) - 1 else starts[batch.num_decodes]
    parts: list[_Decodes | _Prefills] = []
    if cut:
        parts.append(_plan_decodes(batch, starts, cut, cache.shape[1], planning))
    if cut < starts[-1]:
        parts.append(_plan_prefills(batch, slice(cut, starts[-1]), queries.values, planning))
    return parts


def _plan_decodes(
    batch: IndexerBatch, starts: list[int], rows: int, page_size: int, planning: Planning
) -> _Decodes:
    each, requests = batch.max_query_len, batch.num_decodes
    are_alike = starts == [min(n * each, starts[-1]) for n in range(requests + 1)]
    if are_alike and rows == requests * each and entry(f"{_MODULE}.native_next_n_supported")(each):
        table = batch.block_table
    else:
        each, table = 1, batch.block_table[owners(batch)[:rows]]
    ends, units = kept(planning, batch.ends[:rows].reshape(-1, each)), planning.target.compute_units
    schedule = entry(f"{_MODULE}.get_paged_mqa_logits_metadata")(ends, page_size, units)
    return _Decodes(slice(rows), ends, kept(planning, table), kept(planning, schedule))


def _plan_prefills(batch: IndexerBatch, rows: slice, q: Tensor, planning: Planning) -> _Prefills:
    entries = batch.seq_lens[batch.num_decodes :] // batch.ratio
    key_starts = pad(entries.cumsum(0), (1, 0)).int()
    firsts, count = key_starts[owners(batch)[rows] - batch.num_decodes], int(key_starts[-1])
    indices = batch.block_table[batch.num_decodes :], key_starts, firsts, firsts + batch.ends[rows]
    table, key_starts, firsts, ends = (kept(planning, x) for x in indices)
    keys = planning.workspace((count, q.shape[2]), q.dtype)
    scales = planning.workspace((count, 4), torch.uint8)
    return _Prefills(rows, table, key_starts, firsts, ends, keys, scales)


def _logits(queries: IndexerQueries, cache: Tensor, part: _Decodes | _Prefills, width: int) -> Any:
    q, weights = queries.values[part.rows], queries.weights[part.rows]
    if isinstance(part, _Decodes):
        q = q.view(*part.ends.shape, *q.shape[1:])
        paging = part.ends, part.table, part.schedule
        return entry(_PAGED)((q, None), cache.unsqueeze(2), weights, *paging, width)
    entry(_GATHER)(cache, part.keys, part.scales, part.table, part.key_starts)
    keys = part.keys, part.scales.view(torch.float32)[:, 0]
    return entry(_GATHERED)((q, None), keys, weights, part.firsts, part.ends, width)


def indexer_logits(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    step: list[_Decodes | _Prefills],
) -> Tensor | None:
    for part in step:
        logits: Tensor = _logits(queries, cache, part, out.shape[1])
        if len(logits) == len(out):
            return logits
        out[part.rows] = logits
    return None


# It asserts contiguous queries, and pages of 32 or 64 entries.
ADAPTER = Adapter(
    indexer_logits,
    (_PAGED, _GATHERED, _GATHER),
    Scope(
        head_sizes=(128,),
        page_sizes=(64,),
        sizes={"heads": Limit(one_of=(32, 64))},
        without=("mxfp4-cache", "preshuffled", "strided-io", "odd-strides"),
        opt_in=("fp8-cache",),
    ),
    plan_indexer,
)
