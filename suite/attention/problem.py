"""A case's numbers and its right answer, which no serving condition changes."""

import math
from functools import cached_property

import torch

from reference.attention import attention
from suite.attention.patterns import PATTERNS
from suite.drawing import Draws


class Problem:
    def __init__(self, case, seed, fp8_flavour):
        self.case, self.seed = case, seed
        self.dtype = getattr(torch, case.dtype)
        self.cache_dtype = getattr(torch, f"float8_{fp8_flavour}") if case.fp8 else self.dtype
        draws = Draws(seed)
        # Never the usual 1 / sqrt(Dk), which a kernel could assume.
        self.scale = draws.python.choice([0.8, 1.15]) / math.sqrt(case.sizes[0])
        pattern = PATTERNS[case.pattern]
        drawn = [pattern(case, draws, new, keys, self.scale) for new, keys in case.requests]
        self.q = [q.to(self.dtype) for q, _, _ in drawn]
        self.k, self.k_descale = self._store([k for _, k, _ in drawn], draws)
        v_gain = 5 if case.fp8 else 1  # so that one descale cannot stand in for the other
        self.v, self.v_descale = self._store([v * v_gain for _, _, v in drawn], draws)
        self.sinks = self._draw_sinks(draws) if case.sinks else None

    def _store(self, tensors, draws):
        if not self.case.fp8:
            return [x.to(self.dtype) for x in tensors], None
        most = torch.finfo(self.cache_dtype).max
        descale = max(float(x.abs().max()) for x in tensors) / most
        if draws.python.random() < 0.5:  # then dequantising is exact, and the bound is tighter
            descale = 2.0 ** math.ceil(math.log2(descale))
        stored = [(x / descale).clamp(-most, most).to(self.cache_dtype) for x in tensors]
        return stored, torch.tensor(descale, dtype=torch.float32)

    def _draw_sinks(self, draws):
        """Most take a fair share of the last row's weight. One takes none of it, and one all."""
        case, (query_heads, kv_heads) = self.case, self.case.heads
        k = _real(self.k[0], self.k_descale)[-(case.window or len(self.k[0])) :]
        q = self.q[0][-1].double().view(kv_heads, query_heads // kv_heads, -1)
        score = self.scale * (q @ k.permute(1, 2, 0)).flatten(0, 1)
        if case.softcap:
            score = case.softcap * (score / case.softcap).tanh()
        sinks = score.logsumexp(-1) + draws.normal(query_heads)
        sinks[2::7] -= 40
        sinks[5::7] += 100
        return (sinks * 64).round().float() / 64  # so that no machine's last bits show

    @cached_property
    def answer(self):
        """The exact output of all real tokens, and its bound."""
        sinks = None if self.sinks is None else self.sinks.double()
        scoring = self.scale, self.case.window, self.case.softcap, sinks
        answers = [
            attention(
                q.double(), _real(k, self.k_descale), _real(v, self.v_descale), self.dtype, *scoring
            )
            for q, k, v in zip(self.q, self.k, self.v, strict=True)
        ]
        return tuple(torch.cat(parts) for parts in zip(*answers, strict=True))

    def locate(self, index):
        token, head, column = index
        for request, (new, keys) in enumerate(self.case.requests):
            if token < new:
                position = keys - new + token
                return f"request {request}, position {position}, head {head}, column {column}"
            token -= new
        raise IndexError(index)


def _real(stored, descale):
    return stored.double() if descale is None else stored.double() * descale.double()
