"""Backends that round as FlashInfer does: each split's output, and the merge before its descale."""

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
