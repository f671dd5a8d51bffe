"""FlashInfer's paged decode and prefill, with the `fa2` kernels that it runs on SM12.

As in an engine, a step is planned on the host, in one way for a graph and in another without one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.attention import running_total
from infercts.backends.peers.chunks import with_chunks
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import AttentionBatch, Planning, Scope, Scoring

_DECODE = "flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper"
_PREFILL = "flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper"
_SCHEDULE_BYTES = 8 * 2**20  # as many as its wrappers allocate
_TILE_ROWS, _TILES_PER_UNIT = 128, 2  # the most that it plans with


@dataclass(frozen=True)
class _Step:
    eager: Any
    graphed: Any
    rows: int
    descales: dict[str, float]  # it takes them from the host


def _page_lists(batch: AttentionBatch, page_size: int, decode_rows: int) -> list[Tensor]:
    """Where each request's pages start in a list, that list, and the keys in each last page.

    A decode step has one request for each row, so those with no row are moved to its padding.
    """
    table, has_rows = batch.block_table.cpu(), batch.query_start_loc.cpu().diff() > 0
    lengths = batch.seq_lens.cpu() * has_rows
    listed = table[torch.arange(table.shape[1]) * page_size < lengths[:, None]]
    if decode_rows:
        lengths = torch.nn.functional.pad(lengths[has_rows], (0, decode_rows - int(has_rows.sum())))
    return [running_total(-(-lengths // page_size)), listed, (lengths - 1) % page_size + 1]


def _scratch(q: Tensor, kv_heads: int, requests: int, planning: Planning) -> Tensor:
    """For each row of each tile, an output and a log-sum. It reserves four bytes for each."""
    units = torch.cuda.get_device_properties(q.device).multi_processor_count
    tiles = _TILES_PER_UNIT * units + (requests + 1) * kv_heads
    rows = tiles * _TILE_ROWS + len(q) * q.shape[1]
    return planning.workspace([4 * rows * (q.shape[2] + 1)], torch.uint8)


def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    planning: Planning,
) -> _Step | None:
    starts, (page_size, kv_heads) = batch.query_start_loc.cpu(), k_cache.shape[1:3]
    if not starts[-1]:
        return None
    is_decode = batch.max_query_len == 1
    lists = _page_lists(batch, page_size, len(q) if is_decode else 0)
    requests = len(lists[2])
    scratch = _scratch(q, kv_heads, requests, planning)
    sizes = requests + 1, batch.block_table.numel(), requests, requests + 1
    *list_buffers, starts_buffer = (planning.workspace([size], torch.int32) for size in sizes)
    if is_decode:
        scratch.zero_()  # as its documentation asks
        kind, options = entry(_DECODE), {"use_tensor_cores": True, "backend": "fa2"}
        for_graph: dict[str, Any] = {}
    else:
        lists = [starts.contiguous(), *lists]
        kind, options = entry(_PREFILL), {"backend": "fa2"}
        for_graph = {"qo_indptr_buf": starts_buffer, "max_total_num_rows": len(q)}
    for name, buffer in zip(("indptr", "indices", "last_page_len"), list_buffers, strict=True):
        for_graph[f"paged_kv_{name}_{'buffer' if is_decode else 'buf'}"] = buffer

    def planned(wrapper: Any) -> Any:
        wrapper.reset_workspace_buffer(scratch, planning.workspace([_SCHEDULE_BYTES], torch.uint8))
        wrapper.plan(
            *lists,
            q.shape[1],
            kv_heads,
            q.shape[2],
            page_size,
            sm_scale=scoring.scale,
            window_left=-1 if scoring.window is None else scoring.window - 1,
            logits_soft_cap=scoring.softcap,
            q_data_type=q.dtype,
            kv_data_type=k_cache.dtype,
            disable_split_kv=planning.splits == 1,
            **({} if is_decode else {"causal": True}),
        )
        return wrapper

    descales = {"k_scale": scoring.k_descale, "v_scale": scoring.v_descale}
    step = _Step(
        eager=planned(kind(scratch, "NHD", **options)),
        graphed=planned(kind(scratch, "NHD", use_cuda_graph=True, **options, **for_graph)),
        rows=len(q) if is_decode else int(starts[-1]),
        descales={name: float(value) for name, value in descales.items() if value is not None},
    )
    torch.cuda.synchronize()  # a schedule is copied from its wrapper's memory, which may be freed
    return step


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: _Step | None,
) -> None:
    if step is not None:
        wrapper = step.graphed if torch.cuda.is_current_stream_capturing() else step.eager
        wrapper.run(q[: step.rows], (k_cache, v_cache), out=out[: step.rows], **step.descales)


# The head sizes are those for which vLLM chooses it. Its kernels take no stride for `out`, nor for
# a head's elements, and keep each split's output in q's type. Sinks need other kernels.
_SCOPE = Scope(
    head_sizes=(64, 128, 256, 512),
    without=("diffkv", "sinks", "strided-io", "odd-strides"),
    roundings=("16-bit-partials",),
)
ADAPTER = with_chunks(Adapter(paged_attention, (_DECODE, _PREFILL), _SCOPE, plan_attention))
