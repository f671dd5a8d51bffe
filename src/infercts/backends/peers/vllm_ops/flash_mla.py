"""vLLM's build of FlashMLA, for Hopper: its dense decode, and its sparse one over packed keys."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.latent import SECOND_SOURCE_IN_V4, in_workspace, listed_only
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.backends.peers.vllm_ops.latent import empty_as_minus_infinity
from infercts.protocol import AttentionBatch, Keys, Limit, Planning, Scope, Scoring
from infercts.protocol.latent import VALUE_SIZE

_MODULE = "vllm.third_party.flashmla.flash_mla_interface"
_DECODE, _SCHEDULE = f"{_MODULE}.flash_mla_with_kvcache", f"{_MODULE}.FlashMLASchedMeta"
_BUILT = Requirement(("vllm._flashmla_C", _MODULE), "a vLLM that was built with FlashMLA")
_STRIDES = "strided-io", "odd-strides"  # `out` must be contiguous


def _schedule(call: Callable[..., Any], planning: Planning) -> Any:
    """A step's first call makes its schedule, which vLLM keeps for the other layers."""
    schedule = entry(_SCHEDULE)()
    call(tile_scheduler_metadata=schedule)
    made = schedule.tile_scheduler_metadata, schedule.num_splits
    schedule.tile_scheduler_metadata, schedule.num_splits = in_workspace(planning, *made)
    return schedule


def _dense(q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, **rest: Any) -> Any:
    keys = cache[:, :, None], batch.block_table
    return entry(_DECODE)(
        q, *keys, head_dim_v=VALUE_SIZE, softmax_scale=scoring.scale, causal=True, **rest
    )


def plan_latent(
    q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning
) -> tuple[Any, ...]:
    """It takes as many rows for every request. A ragged step's are gathered into that shape."""
    starts, longest = batch.query_start_loc.long(), batch.max_query_len
    rows = starts[1:, None] + torch.arange(-longest, 0, device=q.device)
    is_real = rows >= starts[:-1, None]
    # For each row of q, its place in that shape. Padding rows read the first.
    places = torch.zeros(len(q), dtype=torch.int64, device=q.device)
    places[rows[is_real]] = is_real.flatten().nonzero()[:, 0]
    is_uniform = len(q) == rows.numel() and bool(is_real.all())
    lengths = batch.seq_lens * is_real.any(1)
    rows, places, lengths = in_workspace(planning, rows.clamp(min=0), places, lengths)
    call = partial(_dense, q[rows], cache, batch, scoring, cache_seqlens=lengths)
    return _schedule(call, planning), lengths, None if is_uniform else rows, places


def latent_attention(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: Tensor | None,
    batch: AttentionBatch,
    scoring: Scoring,
    step: tuple[Any, ...],
) -> None:
    schedule, lengths, rows, places = step
    rest = {"cache_seqlens": lengths, "tile_scheduler_metadata": schedule}
    if rows is None:
        q = torch.unflatten(q, 0, (len(lengths), -1))
        by_request = out.view(len(lengths), 1, -1, VALUE_SIZE)  # it folds tokens into the heads
        _, logs = _dense(q, cache, batch, scoring, out=by_request, **rest)
    else:
        result, logs = _dense(q[rows], cache, batch, scoring, **rest)
        out.copy_(result.flatten(0, 1)[places])
    if lse is not None:
        lse.copy_(logs.mT.flatten(0, 1)[places])


def _sparse(q: Tensor, sources: Sequence[Keys], scoring: Scoring, **rest: Any) -> Any:
    first, *others = sources
    if first.format == "v32":
        rest["indices"] = listed_only(first.slots, first.lengths)[:, None]
    else:
        rest |= {"indices": first.slots[:, None], "topk_length": first.lengths}
    for second in others:
        rest["extra_k_cache"], rest["extra_topk_length"] = second.cache[:, :, None], second.lengths
        rest["extra_indices_in_kvcache"] = second.slots[:, None]
    return entry(_DECODE)(
        q[:, None], first.cache[:, :, None], None, None, VALUE_SIZE, softmax_scale=scoring.scale,
        is_fp8_kvcache=True, attn_sink=scoring.sinks, **rest,
    )  # fmt: skip


def plan_sparse(q: Tensor, sources: Sequence[Keys], scoring: Scoring, planning: Planning) -> Any:
    return _schedule(partial(_sparse, q, sources, scoring), planning)


def sparse_attention(
    q: Tensor, sources: Sequence[Keys], out: Tensor, lse: Tensor | None, scoring: Scoring, step: Any
) -> None:
    _, logs = _sparse(q, sources, scoring, tile_scheduler_metadata=step, out=out[:, None])
    if lse is not None:
        lse.copy_(empty_as_minus_infinity(logs[..., 0]))


_DENSE = Scope(head_sizes=(576,), page_sizes=(64,), without=("fp8-cache", "prefill", *_STRIDES))
_TILES = Limit(multiple_of=64)
_SPARSE = Scope(
    formats=("v4", "v32"),
    sizes={"heads": Limit(one_of=(64, 128)), "k": _TILES, "second_k": _TILES} | SECOND_SOURCE_IN_V4,
    without=("fp8-cache", *_STRIDES),
)
ADAPTERS = (
    Adapter(latent_attention, (_DECODE,), _DENSE, plan_latent, requires=_BUILT),
    Adapter(sparse_attention, (_DECODE,), _SPARSE, plan_sparse, requires=_BUILT),
)
