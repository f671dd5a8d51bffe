"""A step's MXFP4 queries and keys, and their right logits, which no arrangement changes."""

from dataclasses import dataclass
from functools import cached_property

import torch

from reference import indexer
from reference.mxfp4 import dequantize
from suite.common.batching import locate_row
from suite.common.drawing import Draws
from suite.indexer.checks import LARGEST_SCALE

_ONE = 127  # the scale byte of 1.0


@dataclass
class Layer:
    """Everything is a list with one element for each request."""

    role: str
    ratio: int
    cache: int  # which of the problem's it reads
    queries: list  # values, scales and weights
    keys: list  # values and scales
    ends: list

    def _each(self, oracle):
        """[rows, entries of the longest request], with zeros behind the shorter ones."""
        width = max(1, *(len(values) for values, _ in self.keys))
        parts = [
            oracle(dequantize(values, scales), weights.double(), dequantize(*keys))
            for (values, scales, weights), keys in zip(self.queries, self.keys, strict=True)
        ]
        return torch.cat([torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in parts])

    @cached_property
    def logits(self):
        return self._each(indexer.logits)

    @cached_property
    def bound(self):
        return self._each(indexer.logits_bound)


class Problem:
    """Each request's numbers come from its own seed, so they stay when its neighbours change."""

    def __init__(self, case, seed, context):
        self.case, self.seed, self.layers, self.caches = case, seed, [], []
        self.is_exact = case.pattern in ("exact", "ties")
        by_ratio = {}
        for number, (role, ratio) in enumerate(case.layers):
            if case.own_caches or ratio not in by_ratio:
                by_ratio[ratio] = len(self.caches)
                self.caches.append((ratio, self._cache(number, ratio)))
            queries = self._each_request(number + 100, self._queries)
            ends = [torch.arange(end - new + 1, end + 1) // ratio for new, end in case.requests]
            keys = self.caches[by_ratio[ratio]][1]
            self.layers.append(Layer(role, ratio, by_ratio[ratio], queries, keys, ends))

    def _cache(self, number, ratio):
        keys, shared = (
            self._each_request(number, self._keys, ratio),
            self.case.shared_prefix // ratio,
        )
        for later in keys[1:]:
            for own, first in zip(later, keys[0], strict=True):
                own[:shared] = first[:shared]
        return keys

    def _each_request(self, stream, draw, *arguments):
        return [
            draw(Draws(self.seed + 1009 * stream + request), request, *arguments)
            for request in range(len(self.case.requests))
        ]

    def _extreme_scales(self, request):
        """For each group, a key's byte and a query's: the ends of their ranges, or of the sum's."""
        pairs = [(1, 252), (252, 1), (2, 250), (200, 50)], [(175, 175)], [(80, 80)]
        chosen = pairs[request % len(pairs)] * 4
        return torch.tensor(chosen[: self.case.head_size // 32]).T

    def _scales(self, draws, request, side, *shape):
        shape = *shape, self.case.head_size // 32
        if self.case.pattern == "extremes":
            near = self._extreme_scales(request)[side] + draws.uniform(-1, 1, *shape).round()
            return near.clamp(1, LARGEST_SCALE).to(torch.uint8)
        spread = 20 if self.case.pattern == "wide" else 1
        return draws.bytes(_ONE - spread, _ONE + spread, *shape)

    def _queries(self, draws, request):
        case, new = self.case, self.case.requests[request][0]
        values = draws.bytes(0, 256, new, case.heads, case.head_size // 2)
        scales = self._scales(draws, request, 1, new, case.heads)
        weights = (draws.normal(new, case.heads) + 0.5) * 2.0 ** draws.python.choice([-6, 0])
        if case.pattern == "negative":
            weights = -weights.abs()
        if self.is_exact:
            weights = draws.uniform(-4, 8, new, case.heads).round() / 8
        return values, scales, weights.float() * 2.0**case.magnitude

    def _keys(self, draws, request, ratio):
        case, (new, tokens) = self.case, self.case.requests[request]
        count, entry = tokens // ratio, torch.arange(tokens // ratio)
        values = draws.bytes(0, 256, count, case.head_size // 2)
        scales = self._scales(draws, request, 0, count)
        if case.pattern in ("noise", "exact"):
            # Large keys at the edges, so that losing one shows in a selection. In every other
            # request the newest are small instead, so that only force keeps their block.
            newest = entry >= count - min(new, 16) - 8 * (request % 2) - 1
            edge = ((entry + 1) % 32 < 2) & (draws.uniform(0, 1, count) < 0.4)
            scales[edge | newest] += 1
            scales[newest] -= 3 * (request % 2)
        if case.pattern == "ties":
            copied = (draws.uniform(0, min(count, 5), count)).long()
            values, scales = values[copied], scales[copied]
            zero = draws.uniform(0, 1, count) < 0.5  # under any writer's floor
            values[zero] &= 0x88
            scales[zero] = draws.bytes(0, 2, *scales[zero].shape) * draws.python.choice([1, 252])
        return values, scales

    def candidates(self, layer):
        """For consumers with no source: any order, with -1 and unseen ids among them."""
        case, rows = self.case, []
        for request, ends in enumerate(layer.ends):
            draw = Draws(self.seed - request).python
            for end in ends.tolist():
                blocks = -(-end // case.candidate_block)
                # Enough for k entries, since a kernel that masks need not know how many it has.
                least = min(blocks, case.pool, (case.k - 2) // case.candidate_block + 2)
                ids = draw.sample(range(blocks), draw.randint(least, min(blocks, case.pool)))
                unusable = [draw.choice([-1, -1, blocks + n]) for n in range(case.pool - len(ids))]
                rows.append(_arranged(draw, ids, unusable))
        return torch.tensor(rows, dtype=torch.int32).view(-1, case.pool)

    def locate(self, row):
        return locate_row(self.case.requests, row)


def _arranged(draw, ids, unusable):
    """The unusable ids are scattered; or lie in runs, which a kernel may take for the end."""
    if draw.random() < 0.5:
        return draw.sample(ids + unusable, len(ids) + len(unusable))
    cut = draw.choice([0, len(ids) // 2])
    return ids[:cut] + sorted(unusable) + ids[cut:]
