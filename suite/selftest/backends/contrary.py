"""A right backend that takes the other side of each choice that the contract leaves open."""

import torch

from infercts import PageLayout, Scope
from infercts.backends import plain
from suite.selftest.backends.right import Right

supports = dict.fromkeys(["paged_attention", "topk", "indexer_logits"], Scope(without=["graph"]))
# It rounds the probabilities to the operand type, and has no use for splits or scratch.
paged_attention = Right().paged_attention


def topk(logits, lengths, out):
    """The last of equal scores win, and the worst comes first."""
    out.fill_(-1)
    for row, length, chosen in zip(logits, lengths.tolist(), out, strict=True):
        best = row[: max(length, 0)].sort(stable=True).indices[-len(chosen) :]
        chosen[: len(best)] = best


def mxfp4_quantize(x, values, scales):
    plain.mxfp4_quantize(x, values, scales)
    values |= torch.where(values & 0x07 == 0, 0x08, 0).byte()
    values |= torch.where(values & 0x70 == 0, 0x80, 0).byte()


def pack_indexer_cache(values, scales, layout):
    """Each entry's scales come just before its values."""
    return torch.cat([scales, values], 2)


def indexer_logits(queries, cache, layout, out, batch, step):
    groups, used = cache.shape[2] // 17, batch.block_table.unique()
    pages = cache[used.long()]
    natural = torch.cat([pages[..., groups:].flatten(1), pages[..., :groups].flatten(1)], 1)
    table = torch.searchsorted(used, batch.block_table.contiguous())
    out.fill_(torch.inf)  # columns past a row's end are unspecified
    renumbered = type(batch)(**vars(batch) | {"block_table": table})
    layout = PageLayout("natural", layout.heads)
    plain.indexer_logits(queries, natural.view(pages.shape), layout, out, renumbered)
