"""Logits, top-k and the layers, one request at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.backends.plain import indexer_fp8, mxfp4
from infercts.backends.plain.indexer_writers import offsets
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Selection

_ROWS = 64  # at a time, since products are as many times the logits as there are heads


def _select(scores: Tensor, eligible: Tensor, out: Tensor) -> None:
    """Integers order the scores, so that an eligible -inf comes before the rest."""
    bits = scores.contiguous().view(torch.int32).long()
    order = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).masked_fill(~eligible, -(2**32))
    best = order.topk(min(out.shape[1], scores.shape[1]))
    chosen = best.indices.masked_fill(best.values == -(2**32), -1)
    out.copy_(pad(chosen, (0, out.shape[1] - chosen.shape[1]), value=-1))


def _below(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def topk(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
    _select(logits, _below(lengths, logits.shape[1]), out)


def _each_logits(
    queries: IndexerQueries, cache: Tensor, layout: PageLayout, batch: IndexerBatch
) -> Iterator[tuple[slice, Tensor]]:
    entries, lengths = cache.shape[1], batch.seq_lens.tolist()
    for request, (first, last) in enumerate(pairwise(batch.query_start_loc.tolist())):
        if first == last:
            continue
        entry = torch.arange(lengths[request] // batch.ratio, device=cache.device)
        pages = batch.block_table[request, entry // entries].long()[:, None]
        values, scales = (
            cache.flatten(1)[pages, x] for x in offsets(cache, layout, entry % entries)
        )
        k = (
            indexer_fp8.decode(values, scales, layout)
            if layout.fp8
            else mxfp4.decode(values, scales)
        )
        for start in range(first, last, _ROWS):
            rows = slice(start, min(start + _ROWS, last))
            q = queries.values[rows]
            q = q.float() if queries.scales is None else mxfp4.decode(q, queries.scales[rows])
            products = q @ k.T
            yield rows, products.relu_().mul_(queries.weights[rows, :, None]).sum(1)


def indexer_logits(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    step: None = None,
) -> None:
    for rows, logits in _each_logits(queries, cache, layout, batch):
        out[rows, : logits.shape[1]] = logits


def indexer_layer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    selection: Selection,
    role: str,
    step: None = None,
) -> None:
    candidates, size = selection.candidates, selection.block
    out[: len(batch.ends)] = -1
    for rows, logits in _each_logits(queries, cache, layout, batch):
        ends, width = batch.ends[rows], logits.shape[1]
        eligible, blocks = _below(ends, width), -(-width // size)
        if role == "source" and candidates is not None:
            seen = pad(
                logits.masked_fill(~eligible, -torch.inf), (0, -width % size), value=-torch.inf
            )
            best, counts = seen.view(len(ends), blocks, size).amax(2), -(-ends // size)
            best = best.masked_fill(~_below(counts - 1, blocks), torch.inf)
            _select(best, _below(counts, blocks), candidates[rows])
        elif role == "consumer" and candidates is not None:
            # Unusable ids land in a spare column at either end.
            marks = torch.zeros(len(ends), blocks + 2, dtype=torch.bool, device=out.device)
            marks.scatter_(1, candidates[rows].long().clamp(-1, blocks) + 1, True)
            eligible &= marks[:, 1:].repeat_interleave(size, 1)[:, :width]
        _select(logits, eligible, out[rows])
