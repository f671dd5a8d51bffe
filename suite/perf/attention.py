"""Paged attention, timed."""

import torch

from infercts import AttentionBatch, Scoring
from infercts.harness.cases.checks import assert_within
from reference.attention import attention
from suite.attention.case import AttentionCase
from suite.perf.workload import Workload, assert_finite, sample

_CHECKED_TOKENS = 4


class Attention(Workload, frozen=True, kw_only=True):
    case: AttentionCase
    operation = "paged_attention"

    def outside(self, scope):
        return self.case.settled(scope).outside(scope)

    @property
    def work(self):
        case, keys, pairs = self.case, 0, 0
        for new, end in case.requests:
            window = case.window or end
            keys += min(end, window + new - 1)
            pairs += sum(min(seen, window) for seen in range(end - new + 1, end + 1))
        width = sum(case.sizes)
        return keys * case.heads[1] * width * (1 if case.fp8 else 2), pairs * case.heads[
            0
        ] * width * 2

    def prepare(self, bench):
        case = self.case.settled(bench.scope)
        (heads, kv_heads), dtype = case.heads, getattr(torch, case.dtype)
        new_tokens, lengths = zip(*case.requests, strict=True)
        table, pages = bench.shuffled_table(lengths, case.page_size)
        q = bench.normal(sum(new_tokens), heads, case.sizes[0], dtype=dtype)
        pool = bench.normal(pages, case.page_size, kv_heads, sum(case.sizes), dtype=dtype)
        pool = pool.to(getattr(torch, f"float8_{bench.rig.target.fp8}")) if case.fp8 else pool
        k, v = pool.split(case.sizes, 3)
        caches = getattr(bench.backend, "pack_kv_cache", lambda *both: both)(k, v)
        out = bench.unwritten(len(q), heads, case.sizes[1], dtype=dtype)
        starts = bench.ints([0, *new_tokens]).cumsum(0).int()
        batch = AttentionBatch(starts, bench.ints(lengths), table, max(new_tokens), max(lengths))
        sinks = bench.normal(heads, dtype=dtype).float() if case.sinks else None
        one = torch.ones((), device=bench.device) if case.fp8 else None
        scale = case.scale or case.sizes[0] ** -0.5
        scoring = Scoring(scale, case.window, case.softcap, sinks, one, one)
        step = bench.planned("plan_attention", q, *caches, batch, scoring)

        def check(_):
            assert_finite("out", out)
            group = heads // kv_heads
            for turn, request in enumerate(sample(len(lengths))):
                kv_head, end = (kv_heads - 1 - turn) % kv_heads, int(starts[request + 1])
                rows = slice(end - min(new_tokens[request], _CHECKED_TOKENS), end)
                own = slice(kv_head * group, (kv_head + 1) * group)
                pages = (
                    x.view(torch.uint8)[table[request], :, kv_head].view(x.dtype) for x in (k, v)
                )
                keys = (x.flatten(0, 1)[: lengths[request], None].cpu().double() for x in pages)
                own_sinks = None if sinks is None else sinks[own].cpu().double()
                answer = attention(
                    q[rows, own].cpu().double(), *keys, dtype, scale, case.window, case.softcap,
                    own_sinks,
                )  # fmt: skip
                assert_within(f"request {request}'s out", out[rows, own].cpu(), *answer)

        return lambda: bench.backend.paged_attention(q, *caches, out, batch, scoring, step), check
