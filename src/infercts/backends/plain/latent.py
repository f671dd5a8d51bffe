"""Latent attention, one request or a few rows at a time; and the merge."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infercts.backends.plain.latent_cache import gather
from infercts.protocol import AttentionBatch, Keys, Scoring
from infercts.protocol.latent import VALUE_SIZE

_KEYS_AT_A_TIME = 2**14  # that sparse attention gathers


def latent_attention(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: Tensor | None,
    batch: AttentionBatch,
    scoring: Scoring,
    step: None = None,
) -> None:
    starts, size = batch.query_start_loc.tolist(), cache.shape[1]
    for request, length in enumerate(batch.seq_lens.tolist()):
        rows, window = slice(starts[request], starts[request + 1]), scoring.window or length
        if rows.start == rows.stop:
            continue
        cached = length - (rows.stop - rows.start)
        key = torch.arange(max(0, cached - window + 1), length, device=q.device)
        position = torch.arange(cached, length, device=q.device)[:, None]
        slots = batch.block_table[request, key // size].long() * size + key % size
        visible = (key <= position) & (key > position - window)
        _attend(q, gather(cache, "plain", slots), visible, out, lse, rows, scoring)


def sparse_attention(
    q: Tensor,
    sources: Sequence[Keys],
    out: Tensor,
    lse: Tensor | None,
    scoring: Scoring,
    step: None = None,
) -> None:
    count = max(1, _KEYS_AT_A_TIME // max(1, sum(source.slots.shape[1] for source in sources)))
    for first in range(0, len(q), count):
        rows, keys, visible = slice(first, first + count), [], []
        for source in sources:
            slots = source.slots[rows]
            place = torch.arange(slots.shape[1], device=q.device)
            visible.append((place < source.lengths[rows, None]) & (slots >= 0))
            found = gather(source.cache, source.format, slots * visible[-1])
            keys.append(found.masked_fill_(~visible[-1][..., None], 0))
        _attend(q, torch.cat(keys, 1), torch.cat(visible, 1), out, lse, rows, scoring)


def _attend(
    q: Tensor,
    keys: Tensor,
    visible: Tensor,
    out: Tensor,
    lse: Tensor | None,
    rows: slice,
    scoring: Scoring,
) -> None:
    """`keys` are [N, Dk] for all rows or [rows, N, Dk], and `visible` is [rows, N]."""
    if scoring.k_descale is not None:
        keys = keys * scoring.k_descale
    scores = q[rows].float() @ keys.mT * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    total = scores.logsumexp(-1)
    if lse is not None:
        lse[rows] = total
    weights = scores.softmax(-1)
    if scoring.sinks is not None:
        weights = weights * (total - scoring.sinks).sigmoid()[..., None]
    out[rows] = weights.where(visible.any(-1)[:, None, None], 0) @ keys[..., :VALUE_SIZE]


def merge_attention(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    a_share, b_share = (
        (part.float() * (own - other).sigmoid()[..., None]).where(own[..., None] > -torch.inf, 0)
        for part, own, other in ((a, a_lse, b_lse), (b, b_lse, a_lse))
    )
    out.copy_(a_share + b_share)
    if lse is not None:
        lse.copy_(torch.logaddexp(a_lse, b_lse))
