"""A case's numbers and its right answer, which no serving condition changes."""

import math

import torch

from reference.attention import attention
from suite.attention.patterns import PATTERNS
from suite.common.batch_axes import REPEAT_PERIOD
from suite.common.batching import locate_row
from suite.common.drawing import Draws

_ORACLE_TOKENS = 64  # at a time, so that a long prefill's scores stay in the host's caches


class Problem:
    def __init__(self, case, seed, context):
        self.case, self.seed, self._answers = case, seed, {}
        fp8, self._scope = context.target.fp8, context.scope
        self.dtype = getattr(torch, case.dtype)
        self.cache_dtype = getattr(torch, f"float8_{fp8}") if case.fp8 else self.dtype
        draws = Draws(seed)
        # Never the usual 1 / sqrt(Dk), which a kernel could assume.
        self.scale = case.scale or draws.python.choice([0.8, 1.15]) / math.sqrt(case.sizes[0])
        pattern = PATTERNS[case.pattern]
        period = REPEAT_PERIOD if case.repeats else len(case.requests)
        kinds = [(*request, n % period) for n, request in enumerate(case.requests)]
        distinct = list(dict.fromkeys(kinds))
        self._sources = [distinct.index(kind) for kind in kinds]
        drawn = [pattern(case, draws, new, keys, self.scale) for new, keys, _ in distinct]
        qs, ks, vs = zip(*drawn, strict=True)
        prefix = case.shared_prefix
        for k, v in zip(ks[1:], vs[1:], strict=True):
            k[:prefix], v[:prefix] = ks[0][:prefix], vs[0][:prefix]
        if case.fp8:  # so that one descale cannot stand in for the other
            vs = [5 * v for v in vs]
        k_descale, v_descale = case.descales or (None, None)
        self.k, self.k_descale = self._store(ks, k_descale, draws)
        self.v, self.v_descale = self._store(vs, v_descale, draws)
        self.q, self.q_descale = [q.to(self.dtype) for q in qs], None
        if case.fp8_queries:
            self.q, self.q_descale = self._store(qs, None, draws)
        self.q, self.k, self.v = ([x[n] for n in self._sources] for x in (self.q, self.k, self.v))
        self.sinks = self._draw_sinks(draws) if case.sinks else None

    def _store(self, tensors, descale, draws):
        if not self.case.fp8:
            return [x.to(self.dtype) for x in tensors], None
        most = torch.finfo(self.cache_dtype).max
        if descale is None:
            descale = (max(float(x.abs().max()) for x in tensors) or 1) / most
            if draws.python.random() < 0.5:  # then dequantising is exact, and the bound tighter
                descale = 2.0 ** math.ceil(math.log2(descale))
        stored = [(x / descale).clamp(-most, most).to(self.cache_dtype) for x in tensors]
        return stored, torch.tensor(descale, dtype=torch.float32)

    def _draw_sinks(self, draws):
        """Most take a fair part of the last row's weight. One takes none of it, and one all."""
        case, (query_heads, kv_heads) = self.case, self.case.heads
        k = _real(self.k[0], self.k_descale)[case.first_visible(len(self.k[0]) - 1) :]
        q = _real(self.q[0][-1], self.q_descale).view(kv_heads, query_heads // kv_heads, -1)
        score = self.scale * (q @ k.permute(1, 2, 0)).flatten(0, 1)
        if case.softcap:
            score = case.softcap * (score / case.softcap).tanh()
        sinks = score.logsumexp(-1) + draws.normal(query_heads)
        sinks[2::7] -= 40
        sinks[5::7] += 100
        if case.pattern == "extremes":  # engines switch a head's sink off with -inf
            sinks[::5], sinks[1::5], sinks[2::5] = -torch.inf, -30_000, 30_000
        return sinks.to(self.dtype).float()  # a model's own type, in which some kernels take them

    def answer(self, *scoring):
        """For a scale, a window and a chunk: the exact output of all real tokens, and its bound."""
        if scoring not in self._answers:
            self._answers[scoring] = self._answer(*scoring)
        return self._answers[scoring]

    def _answer(self, scale, window, chunk=None):
        sinks = None if self.sinks is None else self.sinks.double()
        scoring = scale, window, self.case.softcap, sinks
        allowed = allowances(self._scope, self.v_descale, self.case.fp8_queries) | {"chunk": chunk}

        def slices(request):
            k, v = _real(self.k[request], self.k_descale), _real(self.v[request], self.v_descale)
            seen = len(k) - len(self.q[request])
            for rows in _real(self.q[request], self.q_descale).split(_ORACLE_TOKENS):
                seen += len(rows)
                yield attention(rows, k[:seen], v[:seen], self.dtype, *scoring, **allowed)

        distinct = {n: list(slices(self._sources.index(n))) for n in set(self._sources)}
        answers = [answer for n in self._sources for answer in distinct[n]]
        return tuple(torch.cat(parts) for parts in zip(*answers, strict=True))

    def locate(self, index):
        row, head, column = index
        token = locate_row(self.case.requests, row, self.case.forgotten)
        return f"{token}, head {head}, column {column}"


def allowances(scope, v_descale, fp8_queries=False):
    """The oracle's options for the roundings that a backend declares."""
    return {
        "rounded_partials": "16-bit-partials" in scope.roundings,
        "fp8_weights": fp8_queries and "fp8-weights" in scope.roundings,
        "short_accumulator": fp8_queries and "short-accumulator" in scope.roundings,
        "v_descale": None if v_descale is None else float(v_descale),
    }


def _real(stored, descale):
    return stored.double() if descale is None else stored.double() * descale.double()
