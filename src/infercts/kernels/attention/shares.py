"""The default plan: a step's keys are cut into equal shares, as many as fill the card once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from infercts.kernels.arguments import ceil_div
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.tiles import tiles_for
from infercts.protocol import AttentionBatch, Scoring
from infercts.targets import Target

if TYPE_CHECKING:
    from infercts.protocol import Allocator

_MOST_REQUESTS = 1024  # every program holds all their lengths
_MOST_QUERY = 16  # beside a prefill, most of a decode's blocks of rows would be empty
_LEAST_SHARE = 2  # tiles; less would not pay for the merge


def plan_shares(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    target: Target,
    allocator: Allocator,
) -> Plan:
    """From shapes and upper bounds alone, so one plan serves every replay of a captured step."""
    (tokens, heads, _), (kv_heads, v_size) = q.shape, v_cache.shape[2:]
    requests, longest_query = len(batch.seq_lens), min(batch.max_query_len, tokens)
    tiles = tiles_for(q, k_cache, v_cache, batch, target)
    blocks = ceil_div(longest_query * (heads // kv_heads), tiles.rows)
    keys = batch.max_seq_len
    if scoring.window is not None:
        keys = min(keys, scoring.window + longest_query)
    request_shares = ceil_div(keys, tiles.keys * _LEAST_SHARE)
    programs = target.compute_units * tiles.programs_per_unit
    shares = min(programs // max(blocks * kv_heads, 1), requests * request_shares)
    is_decode = 0 < longest_query <= _MOST_QUERY and requests <= _MOST_REQUESTS
    if not is_decode or min(shares, request_shares) < 2:
        return Plan(target)
    scratch = Scratch.allocate(allocator, longest_query, heads, 2 * shares, v_size)
    return Plan(target, scratch, shares)
