"""A step's queries and keys, and their right logits, which no arrangement changes."""

from dataclasses import dataclass
from functools import cached_property

import torch

from reference import indexer, indexer_fp8
from reference.mxfp4 import dequantize
from suite.common.batching import locate_row
from suite.common.drawing import Draws
from suite.indexer.checks import LARGEST_SCALE
from suite.indexer.lattice import lattice

_ONE = 127  # the scale byte of 1.0


def logits_of(queries, keys, fp8):
    """From the queries' values, scales and weights, and the keys' values and scales."""
    values, scales, weights = queries
    if not fp8:
        return indexer.logits(dequantize(values, scales), weights.double(), dequantize(*keys))
    q, k = indexer_fp8.decode(values, fp8), indexer_fp8.decode(keys[0], fp8)
    return indexer.logits(q, weights.double(), k) * indexer_fp8.scale_values(keys[1]).T


def bound_of(queries, keys, fp8):
    values, scales, weights = queries
    if not fp8:
        return indexer.logits_bound(dequantize(values, scales), weights.double(), dequantize(*keys))
    q, k = indexer_fp8.decode(values, fp8), indexer_fp8.decode(keys[0], fp8)
    return indexer_fp8.logits_bound(q, weights.double(), k, indexer_fp8.scale_values(keys[1]))


@dataclass
class Layer:
    """Everything is a list with one element for each request."""

    role: str
    ratio: int
    cache: int  # which of the problem's it reads
    queries: list  # values, scales and weights
    keys: list  # values and scales
    ends: list
    fp8: str | None  # with it, the queries' scales are None

    def _each(self, oracle):
        """[rows, entries of the longest request], with zeros behind the shorter ones."""
        width = max(1, *(len(values) for values, _ in self.keys))
        parts = [oracle(*pair, self.fp8) for pair in zip(self.queries, self.keys, strict=True)]
        return torch.cat([torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in parts])

    @cached_property
    def logits(self):
        return self._each(logits_of)

    @cached_property
    def bound(self):
        return self._each(bound_of)


class Problem:
    """Each request's numbers come from its own seed, so they stay when its neighbours change."""

    def __init__(self, case, seed, context):
        self.case, self.seed, self.layers, self.caches = case, seed, [], []
        self.is_exact = case.pattern in ("exact", "ties")
        self.fp8, by_ratio = case.fp8_on(context.target), {}
        for number, (role, ratio) in enumerate(case.layers):
            if case.own_caches or ratio not in by_ratio:
                by_ratio[ratio] = len(self.caches)
                self.caches.append((ratio, self._cache(number, ratio)))
            queries = self._each_request(number + 100, self._queries)
            ends = [torch.arange(end - new + 1, end + 1) // ratio for new, end in case.requests]
            keys = self.caches[by_ratio[ratio]][1]
            self.layers.append(Layer(role, ratio, by_ratio[ratio], queries, keys, ends, self.fp8))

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
        if self.fp8:
            (values, size), scales = self._fp8_queries(draws, new), None
        else:
            values, size = draws.bytes(0, 256, new, case.heads, case.head_size // 2), 1
            scales = self._scales(draws, request, 1, new, case.heads)
        weights = (draws.normal(new, case.heads) + 0.5) * 2.0 ** draws.python.choice([-6, 0])
        if case.pattern == "negative":
            weights = -weights.abs()
        if self.is_exact:
            weights = draws.uniform(-4, 8, new, case.heads).round() / 8
        return values, scales, (weights / size).float() * 2.0**case.magnitude

    def _emphasis(self, draws, request, count):
        """Exponents [count, 1] that make the keys at the edges large, so that losing one shows.

        In every other request the newest are small instead, so that only force keeps their block.
        """
        new, entry = self.case.requests[request][0], torch.arange(count)
        if self.case.pattern not in ("noise", "exact"):
            return torch.zeros_like(entry)[:, None]
        newest = entry >= count - min(new, 16) - 8 * (request % 2) - 1
        edge = ((entry + 1) % 32 < 2) & (draws.uniform(0, 1, count) < 0.4)
        return ((edge | newest).long() - 3 * (request % 2) * newest)[:, None]

    def _fp8_vectors(self, draws, *shape):
        """Codes, and a power of two near each vector's size. Two patterns leave the lattice."""
        shape, ones = (*shape, self.case.head_size), torch.ones(*shape, 1, dtype=torch.float64)
        if self.case.pattern == "rounded":
            return indexer_fp8.encode((draws.normal(*shape) * 40).clamp(-224, 224), self.fp8), ones
        if self.case.pattern == "extremes":
            codes = draws.bytes(0, 256, *shape)
            return codes.masked_fill(indexer_fp8.decode(codes, self.fp8).isnan(), 0), ones
        return lattice(draws, self.fp8, *shape)

    def _fp8_queries(self, draws, new):
        case = self.case
        values, size = self._fp8_vectors(draws, new, case.heads)
        if case.pattern == "extremes":  # one product a row, so that every code of a key shows
            places = case.heads * case.head_size
            kept = torch.arange(places) == draws.uniform(0, places, new, 1).long()
            values = values.masked_fill(values & 0x7F == 0, 1) * kept.view(values.shape)
        return values, size[..., 0]

    def _fp8_keys(self, draws, request, count):
        values, size = self._fp8_vectors(draws, count)
        spread = 20 if self.case.pattern == "wide" else 0.5
        exponent = draws.uniform(-spread, spread, count, 1) + self._emphasis(draws, request, count)
        scales = (exponent.round() if self.is_exact else exponent).exp2() / size
        if self.case.pattern == "ties":
            copied = (draws.uniform(0, min(count, 5), count)).long()
            values, scales = values[copied], scales[copied]
            values[draws.uniform(0, 1, count) < 0.5] = 0
        return values, indexer_fp8.scale_bytes(scales)

    def _keys(self, draws, request, ratio):
        case, count = self.case, self.case.requests[request][1] // ratio
        if self.fp8:
            return self._fp8_keys(draws, request, count)
        values = draws.bytes(0, 256, count, case.head_size // 2)
        scales = self._scales(draws, request, 0, count)
        scales = (scales + self._emphasis(draws, request, count)).to(torch.uint8)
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
