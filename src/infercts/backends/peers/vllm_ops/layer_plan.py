"""A step's metadata for vLLM's indexer layers on gfx950.

vLLM's own builder needs a whole engine's configuration, so this calls the planners behind it.
"""

from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.library import entry
from infercts.backends.peers.vllm_ops.workspace import ensure_workspace
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Planning, Selection

_RECORDS = "vllm.v1.attention.backends.mla.indexer"
_PLANNERS = "vllm.v1.attention.backends.mla.rocm_paged_mxfp4_indexer"
_OPS = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer"
# vLLM's defaults: the bytes of a prefill launch's logits, and the contexts, in pools, from which
# consumers gather.
_LOGITS_BUDGET, _DECODE_GATHER_POOLS, _PREFILL_GATHER_POOLS = 512 * 2**20, 3.0, 1.5


def plan_indexer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    batch: IndexerBatch,
    selection: Selection,
    planning: Planning,
) -> Any:
    ensure_workspace(cache.device)
    return _Step(queries, cache, layout, batch, selection, planning).metadata


class _Step:
    def __init__(
        self,
        queries: IndexerQueries,
        cache: Tensor,
        layout: PageLayout,
        batch: IndexerBatch,
        selection: Selection,
        planning: Planning,
    ) -> None:
        self._batch, self._planning = batch, planning
        head_size, pool = 2 * queries.values.shape[2], selection.candidates
        self._geometry = layout.heads, head_size, cache.shape[1]
        blocks, self._block = (0, 0) if pool is None else (pool.shape[1], selection.block)
        # Where vLLM would refuse to gather, its consumers mask.
        can_gather = blocks.bit_count() == 1 and self._block <= (layout.tile(head_size) or 0)
        self._pool_columns = blocks * self._block * can_gather
        self._starts = batch.query_start_loc.cpu()
        self._contexts = self._kept(batch.seq_lens // batch.ratio)

        rows, decodes = len(batch.ends), batch.num_decodes
        prefills = len(batch.seq_lens) - decodes
        decode_rows = int(self._starts[decodes]) if prefills else rows  # a graph's padding too
        self.metadata = entry(f"{_PLANNERS}.RocmMxfp4IndexerMetadata")(
            seq_lens=batch.seq_lens,
            max_seq_len=batch.max_seq_len,
            slot_mapping=None,
            num_decodes=decodes,
            num_decode_tokens=decode_rows,
            num_prefills=prefills,
            num_prefill_tokens=rows - decode_rows,
            **(self._decode(decode_rows) if decode_rows else {}),
            **(self._prefill() if prefills else {}),
        )

    def _kept(self, values: Tensor) -> Tensor:
        """At the same address in every step, for a graph to read."""
        return self._planning.workspace(values.shape, values.dtype).copy_(values)

    def _least_gathered_context(self, pools: float) -> float | None:
        if not self._pool_columns or self._planning.gather is False:
            return None
        return 0 if self._planning.gather else pools * self._pool_columns

    def _decode(self, rows: int) -> dict[str, Any]:
        batch, starts = self._batch, self._starts[: self._batch.num_decodes + 1]
        owners = torch.searchsorted(starts[:-1], torch.arange(rows).int(), right=True) - 1
        ends, table = batch.ends[:rows], self._kept(batch.block_table[owners])
        lengths = starts.diff().tolist()
        next_n = rows // batch.num_decodes
        native = entry(f"{_PLANNERS}.native_decode")(ends, table, lengths, next_n, self._contexts)
        words = entry(f"{_OPS}.rocm_mxfp4_decode_schedule_words")(*self._geometry, max(next_n, 1))
        width, block = layer_width(batch), self._block
        least = self._least_gathered_context(_DECODE_GATHER_POOLS)
        return {
            "decode": entry(f"{_RECORDS}.DeepSeekV32IndexerDecodeMetadata")(
                block_table=table,
                seq_lens=ends[:, None],
                decode_lens=None,
                requires_padding=False,
                schedule_metadata=None,
            ),
            "decode_row_lens": ends,
            "decode_block_ends": self._kept((ends + block - 1) // block) if block else None,
            "decode_native": native,
            "decode_schedule": entry(f"{_OPS}.build_rocm_mxfp4_decode_schedule")(
                ends, *self._geometry, self._planning.workspace([words], torch.int32), width, native
            ),
            "decode_use_gather": least is not None and width >= least,
        }

    def _prefill(self) -> dict[str, Any]:
        batch, planning, first = self._batch, self._planning, self._batch.num_decodes
        budget = planning.logits_budget or _LOGITS_BUDGET
        cuts = entry(f"{_PLANNERS}.split_prefill_chunks")(
            self._contexts[first:].cpu(), self._starts.diff()[first:], budget, first
        )
        chunks = [self._chunk(requests, rows) for requests, rows in cuts]
        plans = entry(f"{_PLANNERS}.plan_prefill_chunks")(
            chunks,
            self._starts.tolist(),
            batch.seq_lens.cpu(),
            self._contexts,
            batch.ratio,
            self._block,
            self._least_gathered_context(_PREFILL_GATHER_POOLS),
            batch.query_start_loc,
        )
        most_rows = planning.gather_rows or max(1, budget // (4 * max(self._pool_columns, 1)))
        return {
            "prefill": entry(f"{_RECORDS}.DeepseekV32IndexerPrefillMetadata")(chunks),
            "prefill_plans": plans,
            "gather_launches": entry(f"{_PLANNERS}.plan_gather_launches")(chunks, plans, most_rows),
        }

    def _chunk(self, requests: slice, rows: slice) -> Any:
        """The fields left empty serve vLLM's other indexers, which gather keys."""
        first_row = int(self._starts[requests.start])
        start, end = first_row + rows.start, first_row + rows.stop
        ends = self._batch.ends[start:end]
        return entry(f"{_RECORDS}.DeepseekV32IndexerPrefillChunkMetadata")(
            block_table=self._batch.block_table[requests],
            cu_seqlen_ks=torch.zeros_like(ends),
            cu_seqlen_ke=ends,
            cu_seq_lens=None,
            token_to_seq=None,
            total_seq_lens=0,
            max_seqlen_k=layer_width(self._batch),
            token_start=start,
            token_end=end,
            num_reqs=requests.stop - requests.start,
            req_start=requests.start,
        )


def layer_width(batch: IndexerBatch) -> int:
    """What vLLM calls max_model_len, in entries. A model's is never 0."""
    return max(batch.max_seq_len // batch.ratio, 1)
