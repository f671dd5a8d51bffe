"""The default plan: a step's keys are cut into equal shares, as many as fill the card."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.tiles import Tiles, block_tokens, tiles_for
from infercts.protocol import AttentionBatch, Scoring
from infercts.targets import Target

if TYPE_CHECKING:
    from infercts.protocol import Allocator

MOST_REQUESTS = 1024  # every program holds all their lengths
_LEAST_SHARE = 2  # tiles; less would not pay for the merge
_MOST_SMALL_SHARES = 128  # of a request; more cost the merge what small tiles save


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
    # First, so that it is at one address in all plans, where no plan's scratch overwrites it.
    tickets = allocator((1,), torch.int32).zero_() if tiles.slots else None
    blocks = ceil_div(longest_query * (heads // kv_heads), tiles.rows)
    reach = min(n for n in (scoring.window, scoring.chunk, batch.max_seq_len) if n is not None)
    keys = min(batch.max_seq_len, reach + longest_query)
    # A decode's tiles wait for memory and a prefill's do not. With two shares for each program,
    # those that finish early take more.
    rounds = 2 if tiles.slots and requests > 1 and blocks > 1 else 1

    def count_shares(tiles: Tiles) -> int:
        filling = rounds * target.compute_units * tiles.programs_per_unit // kv_heads
        return min(filling, requests * blocks * ceil_div(keys, tiles.keys * _LEAST_SHARE))

    shares, is_short = count_shares(tiles), keys <= tiles.keys * _LEAST_SHARE
    # See `measure` for the blocks that stay off the line.
    is_lone_prefill = requests == 1 and blocks > 1 and (blocks >= 2 * shares or keys < 2 * tokens)
    if shares < 2 or is_short or requests > MOST_REQUESTS or is_lone_prefill:
        return Plan(target, tickets=tickets)
    small_shares = count_shares(tiles_for(q, k_cache, v_cache, batch, target, small=True))
    if small_tiles := small_shares <= _MOST_SMALL_SHARES * requests:
        shares = small_shares
    rows = block_tokens(longest_query, heads // kv_heads)
    scratch = Scratch.allocate(allocator, rows, heads, 2 * shares, v_size)
    return Plan(target, scratch, shares, tickets, rounds, small_tiles)
