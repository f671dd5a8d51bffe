"""aiter's MLA decode, which is a binary, and its Gluon sparse decode for gfx950."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infercts.backends.peers.latent import in_workspace, ragged, row_by_row
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import AttentionBatch, Keys, Limit, Planning, Scope, Scoring

_DECODE = "aiter.mla.mla_decode_fwd"
_SPARSE = "aiter.ops.triton.attention.pa_decode_sparse.pa_decode_sparse"
_STRIDES = "strided-cache", "strided-io", "odd-strides"


def plan_latent(
    q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning
) -> list[Tensor]:
    """As vLLM does, it lists every key's slot as a page of one key."""
    (table, lengths), size = row_by_row(batch, len(q)), cache.shape[1]
    entries = torch.arange(size, dtype=torch.int32, device=q.device)
    return in_workspace(planning, *ragged((table[..., None] * size + entries).flatten(1), lengths))


def _decode(q: Tensor, cache: Tensor, out: Tensor, scale: float, lists: Sequence[Tensor]) -> None:
    (slots, starts), rows = lists, torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    keys = cache.view(-1, 1, 1, q.shape[2])
    entry(_DECODE)(q, keys, out, rows, starts, slots, rows.diff(), 1, sm_scale=scale)


def latent_attention(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: None,
    batch: AttentionBatch,
    scoring: Scoring,
    step: list[Tensor],
) -> None:
    _decode(q, cache, out, scoring.scale, step)


def plan_sparse(
    q: Tensor, sources: Sequence[Keys], scoring: Scoring, planning: Planning
) -> list[list[Tensor]]:
    return [in_workspace(planning, *ragged(source.slots, source.lengths)) for source in sources]


def sparse_attention(
    q: Tensor,
    sources: Sequence[Keys],
    out: Tensor,
    lse: None,
    scoring: Scoring,
    step: list[list[Tensor]],
) -> None:
    first, sinks = sources[0], scoring.sinks
    if first.format == "plain":
        _decode(q, first.cache, out, scoring.scale, step[0])
        return
    extra = {}
    for second, (slots, starts) in zip(sources[1:], step[1:], strict=True):
        extra = {"extra_cache": second.cache, "extra_indices": slots, "extra_indptr": starts}
    if sinks is None:
        sinks = torch.full(q.shape[1:2], -torch.inf, device=q.device)
    out.copy_(entry(_SPARSE)(q, first.cache, *step[0], sinks, scoring.scale, **extra))


def _with(name: str) -> Requirement:
    return Requirement((name.rpartition(".")[0],), "a newer aiter")


# With an fp8 cache, or for the log-sum-exp, vLLM calls other binaries in other ways.
_HEADS, _LEFT_OUT = {"heads": Limit(one_of=(16, 128))}, ("fp8-cache", "lse", *_STRIDES)
_DENSE = Scope(head_sizes=(576,), sizes=_HEADS, without=("multi-query", "prefill", *_LEFT_OUT))
_PLAIN = Scope(
    head_sizes=(576,),
    formats=("plain",),
    sizes=_HEADS,
    without=("any-scales", "two-sources", "sinks", *_LEFT_OUT),
)
_V4 = Scope(formats=("v4",), without=("fp8-cache", "any-scales", "lse", "odd-strides"))

DENSE = Adapter(latent_attention, (_DECODE,), _DENSE, plan_latent, requires=_with(_DECODE))
PLAIN = Adapter(sparse_attention, (_DECODE,), _PLAIN, plan_sparse, requires=_with(_DECODE))
V4 = Adapter(sparse_attention, (_SPARSE,), _V4, plan_sparse, requires=_with(_SPARSE))
