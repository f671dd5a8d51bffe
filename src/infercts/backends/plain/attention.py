"""Paged attention, one request at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from infercts.protocol import AttentionBatch, Scoring


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: None = None,
) -> None:
    starts, lengths = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
    for request, keys in enumerate(lengths):
        rows, window = slice(starts[request], starts[request + 1]), scoring.window or keys
        if rows.start == rows.stop:
            continue
        cached = keys - (rows.stop - rows.start)
        chunk = scoring.chunk or max(keys, 1)
        first = max(cached - window + 1, cached - cached % chunk)
        key = torch.arange(first, keys, device=q.device)
        position = torch.arange(cached, keys, device=q.device)[:, None]
        k = _gather(k_cache, batch.block_table[request], key, scoring.k_descale)
        v = _gather(v_cache, batch.block_table[request], key, scoring.v_descale)
        visible = (
            (key <= position) & (key > position - window) & (key // chunk == position // chunk)
        )
        queries = q[rows].float() * (1 if scoring.q_descale is None else scoring.q_descale)
        out[rows] = _attend(queries, k, v, visible, scoring)


def _gather(cache: Tensor, pages: Tensor, key: Tensor, descale: Tensor | None) -> Tensor:
    """fp32 [Hkv, keys, D]."""
    size = cache.shape[1]
    rows = cache[pages[key // size].long(), key % size].float().transpose(0, 1)
    return rows if descale is None else rows * descale


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """The heads that share a KV head are further rows of one attention."""
    tokens, group = len(q), q.shape[1] // len(k)
    q = torch.unflatten(q, 1, (len(k), group)).transpose(0, 1).flatten(1, 2)
    visible = visible.repeat_interleave(group, 0)
    if scoring.softcap is None and scoring.sinks is None:
        batched = q[None], k[None], v[None]
        (out,) = scaled_dot_product_attention(*batched, visible, scale=scoring.scale)
    else:  # which scaled_dot_product_attention does not take
        scores = q @ k.mT * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * (scores / scoring.softcap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        if scoring.sinks is not None:
            sinks = scoring.sinks.reshape(len(k), group).repeat(1, tokens)
            scores, v = torch.cat([scores, sinks[..., None]], -1), pad(v, (0, 0, 0, 1))
        out = scores.softmax(-1) @ v
    return torch.unflatten(out, 1, (tokens, group)).transpose(0, 1).flatten(1, 2)
