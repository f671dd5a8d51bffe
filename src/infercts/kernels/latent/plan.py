"""Plans from shapes and upper bounds alone, so that one serves every replay of a captured step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, require_count
from infercts.kernels.latent.tiles import SET_UP_TILES, Tiles, is_aligned, tiles_for
from infercts.kernels.latent.validate import check_dense, check_sparse
from infercts.protocol import AttentionBatch, Keys, Planning, Scoring
from infercts.protocol.latent import VALUE_SIZE

_UNPLANNED_SHARES = 1024
_FEW_TILES = 3  # for each compute unit. A sparse step with no more starts sooner in narrow blocks
_LEAST_FILL = 0.9  # of the card


@dataclass(frozen=True)
class Plan:
    made_for: tuple[object, ...]  # what `signature` gave
    tiles: Tiles
    parts: int = 1  # shares of a dense step, or parts of each sparse row's keys
    # The scratch, or None for one pass.
    partial: Tensor | None = None  # fp32 [rows, 512]: weighted values, not yet normalised
    statistics: Tensor | None = None  # fp32 [rows, 2]: the largest score, and the sum of weights
    cuts: Tensor | None = None  # int32 [T, 2]: a dense token's first row there, and its parts


def signature(kind: str, q: Tensor, cache: Tensor) -> tuple[object, ...]:
    """Of a step whose kind is "dense", or a sparse format. A plan serves all that share one."""
    return kind, list(q.shape), cache.dtype


def plan_latent(
    q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring, planning: Planning | None
) -> Plan:
    """Shares of equal work, as many as fill the card once. With no `planning`, one pass."""
    check_dense(q, cache, batch, scoring)
    (tokens, heads, _), requests = q.shape, len(batch.seq_lens)
    target, splits = (planning.target, _splits(planning)) if planning else (None, 1)
    tiles = tiles_for(True, "plain", q, cache, target)  # also faster where few rows are real
    block_tokens, made_for = max(1, tiles.rows // heads), signature("dense", q, cache)
    tasks = min(tokens, tokens // block_tokens + requests)
    programs = target.compute_units if target else _UNPLANNED_SHARES
    shares = max(1, programs // ceil_div(heads, tiles.rows))
    key_tiles = ceil_div(min(batch.max_seq_len, scoring.window or batch.max_seq_len), tiles.keys)
    if planning is None or splits == 1 or (splits is None and key_tiles <= SET_UP_TILES):
        return Plan(made_for, tiles, min(shares, tasks))
    if splits is None:
        shares = min(shares, tasks * (key_tiles + SET_UP_TILES))
        shares = _evened(shares, max(1, requests * ceil_div(batch.max_query_len, block_tokens)))
    else:
        shares = min(max(shares, splits), requests * splits)
    scratch = _scratch(planning, 2 * shares * block_tokens * heads)
    return Plan(made_for, tiles, shares, *scratch, planning.workspace((tokens, 2), torch.int32))


def plan_sparse(
    q: Tensor, sources: Sequence[Keys], scoring: Scoring, planning: Planning | None
) -> Plan:
    """A row's keys are split where the rows alone leave the card idle."""
    check_sparse(q, sources, scoring)
    (tokens, heads, _), format, cache = q.shape, sources[0].format, sources[0].cache
    made_for = signature(format, q, cache)
    if planning is None:
        return Plan(made_for, tiles_for(False, format, q, cache, None))
    target = planning.target
    for is_wide in False, is_aligned(sources[-1].cache):
        tiles = tiles_for(is_wide, format, q, cache, target)
        key_tiles = sum(ceil_div(source.slots.shape[1], tiles.keys) for source in sources)
        if tokens * ceil_div(heads, tiles.rows) * key_tiles <= _FEW_TILES * target.compute_units:
            break
    filling = target.compute_units // max(1, tokens * ceil_div(heads, tiles.rows))
    parts = min(_splits(planning) or filling, key_tiles)
    if parts <= 1:
        return Plan(made_for, tiles)
    return Plan(made_for, tiles, parts, *_scratch(planning, tokens * parts * heads))


def _evened(shares: int, tasks: int) -> int:
    """A few shares fewer, if each then has whole tasks of one length, or a part of only one."""
    even = shares - shares % tasks if tasks <= shares else tasks / ceil_div(tasks, max(shares, 1))
    return int(even) if even % 1 == 0 and even >= _LEAST_FILL * shares else shares


def _splits(planning: Planning) -> int | None:
    if planning.splits is not None:
        require_count("splits", planning.splits, least=1)
    return planning.splits


def _scratch(planning: Planning, rows: int) -> tuple[Tensor, Tensor]:
    allocate = planning.workspace
    return allocate((rows, VALUE_SIZE), torch.float32), allocate((rows, 2), torch.float32)
