"""Backends that round as FlashInfer does, and as FlashAttention-3 does with fp8 queries."""

import dataclasses

import torch

from infercts import Scope
from suite.selftest.backends.faulty import LosesOneKey, NarrowAccumulator, RoundsScores
from suite.selftest.backends.right import Right

SPLITS = 16
DECLARED = {"paged_attention": Scope(roundings=("16-bit-partials",))}


class Undeclared(Right):
    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        self.dtype, descale = q.dtype, scoring.v_descale
        unscaled = dataclasses.replace(scoring, v_descale=1.0)
        super().paged_attention(q, k_cache, v_cache, out, batch, unscaled, step)
        if descale is not None:
            out.copy_(out.float() * descale)

    def weigh(self, weight, v):
        merged = 0
        for own_weight, own_v in zip(weight.chunk(SPLITS, -1), v.chunk(SPLITS), strict=True):
            share = own_weight.sum(-1, keepdim=True).clamp(min=torch.finfo().tiny)
            partial = super().weigh(own_weight / share, own_v)
            merged = merged + share * partial.to(self.dtype).float()
        return merged


class Declared(Undeclared):
    supports = DECLARED


class AlsoLosesOneKey(Declared, LosesOneKey):
    pass


class AlsoRoundsScores(Declared, RoundsScores):
    pass


class AlsoRoundsItsSums(NarrowAccumulator):
    supports = DECLARED


def truncated(x, largest):
    """To 13 bits below the leading bit of `largest`."""
    step = (largest.clamp(min=1e-300).log2().floor() - 13).exp2()
    return (x / step).trunc() * step


def short_dot(a, b):
    """a @ b as Hopper's fp8 instruction sums it: 32 products and the accumulator at a time."""
    total = a.new_zeros(len(a), 1, b.shape[1])
    for left, right in zip(a.split(32, 1), b.split(32), strict=True):
        terms = torch.cat([total, left[..., None] * right], 1)
        total = truncated(terms, terms.abs().amax(1, True)).sum(1, True)
        total = truncated(total, total.abs())
    return total[:, 0]


class Fp8Dots:
    """Decodes with one KV head, and no feature but fp8 queries."""

    supports = {  # noqa: RUF012
        "paged_attention": Scope(
            opt_in=("fp8-queries",), roundings=("fp8-weights", "short-accumulator")
        )
    }
    largest_weight, summed_keys = 256, 256

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        for request in batch.query_start_loc.diff().nonzero().flatten():
            row, keys = batch.query_start_loc[request], int(batch.seq_lens[request])
            pages = batch.block_table[request, : -(-keys // k_cache.shape[1])].long()
            k, v = (cache[pages].flatten(0, 2)[:keys].double() for cache in (k_cache, v_cache))
            scale = scoring.scale * scoring.q_descale * scoring.k_descale
            score = short_dot(q[int(row)].double(), k.T) * scale
            weight = (score - score.amax(1, True)).exp() * self.largest_weight
            rounded = weight.to(q.dtype).double()
            tiles = zip(rounded.split(self.summed_keys, 1), v.split(self.summed_keys), strict=True)
            total = sum(short_dot(*tile) for tile in tiles)
            out[int(row)] = total * scoring.v_descale / weight.sum(1, True)


class UndeclaredFp8Dots(Fp8Dots):
    supports = {"paged_attention": Scope(opt_in=("fp8-queries",))}  # noqa: RUF012


class UnscaledFp8Weights(Fp8Dots):
    largest_weight = 1


class NeverLeavesTheShortAccumulator(Fp8Dots):
    summed_keys = 2**30
