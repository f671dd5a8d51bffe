"""Paged attention, timed."""

import torch

from infercts import AttentionBatch, Scoring
from infercts.harness.cases.checks import assert_within
from reference.attention import attention
from suite.attention.case import AttentionCase
from suite.attention.models import attention_case
from suite.attention.problem import allowances
from suite.attention.step import AttentionCall
from suite.common.batching import (
    starts_of,
)
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample

K = 1024
_CHECKED_TOKENS = 4
_MOST_CACHE_BYTES = 2**30


class TimedAttention(AttentionCall):
    def __init__(self, stage, case, context):
        super().__init__(stage, case, context)
        draws, (heads, kv_heads), dtype = DeviceDraws(stage), case.heads, getattr(torch, case.dtype)
        new_tokens, lengths = zip(*case.requests, strict=True)
        table, pages = draws.block_table(lengths, case.page_size)
        self.q = draws.normal(sum(new_tokens), heads, case.sizes[0], dtype=dtype)
        pool = draws.normal(pages, case.page_size, kv_heads, sum(case.sizes), dtype=dtype)
        pool = pool.to(getattr(torch, f"float8_{context.target.fp8}")) if case.fp8 else pool
        self._pages = pool.split(case.sizes, 3)
        self.k_cache, self.v_cache = context.hook("pack_kv_cache", *self._pages) or self._pages
        self.out = stage.unguarded((len(self.q), heads, case.sizes[1]), dtype)
        indices = draws.ints(starts_of(new_tokens).tolist()), draws.ints(lengths), table
        self.batch = AttentionBatch(*indices, max(new_tokens), max(lengths))
        sinks = draws.normal(heads, dtype=dtype).float() if case.sinks else None
        one = torch.ones((), device=stage.device) if case.fp8 else None
        scale = case.scale or case.sizes[0] ** -0.5
        self.scoring = Scoring(scale, case.window, case.softcap, sinks, one, one)

    def check(self, _):
        assert_finite("out", self.out)
        case, (heads, kv_heads), sinks = self._case, self._case.heads, self.scoring.sinks
        group, allowed = heads // kv_heads, allowances(self._context.scope, self.scoring.v_descale)
        for turn, request in enumerate(sample(len(case.requests))):
            (new, length), table = case.requests[request], self.batch.block_table[request]
            kv_head, end = (
                (kv_heads - 1 - turn) % kv_heads,
                int(self.batch.query_start_loc[request + 1]),
            )
            rows = slice(end - min(new, _CHECKED_TOKENS), end)
            own = slice(kv_head * group, (kv_head + 1) * group)
            pages = (x.view(torch.uint8)[table, :, kv_head].view(x.dtype) for x in self._pages)
            keys = (x.flatten(0, 1)[:length, None].cpu().double() for x in pages)
            own_sinks = None if sinks is None else sinks[own].cpu().double()
            scoring = self.scoring.scale, case.window, case.softcap, own_sinks
            answer = attention(
                self.q[rows, own].cpu().double(), *keys, self.q.dtype, *scoring, **allowed
            )
            assert_within(f"request {request}'s out", self.out[rows, own].cpu(), *answer)


def workload(case, **must_reach):
    keys, pairs, width = 0, 0, sum(case.sizes)
    for new, end in case.requests:
        window = case.window or end
        keys += min(end, window + new - 1)
        pairs += sum(min(seen, window) for seen in range(end - new + 1, end + 1))
    work = Work(
        keys * case.heads[1] * width * (1 if case.fp8 else 2), pairs * case.heads[0] * width * 2
    )
    return Workload(case, work, TimedAttention, must_reach)


def _step(*requests, heads=(32, 8), head_size=128, sm90=0.35):
    return workload(AttentionCase(requests=requests, heads=heads, head_size=head_size), sm90=sm90)


WORKLOADS = {
    "attention-1x32K-8to1": _step((1, 32 * K), heads=(8, 1)),
    "attention-1x8K": _step((1, 8 * K)),
    "attention-1x128K": _step((1, 128 * K), sm90=0.8),
    "attention-8x8K": _step(*[(1, 8 * K)] * 8, sm90=0.75),
    "attention-64x4K": _step(*[(1, 4 * K)] * 64, sm90=0.8),
    "attention-11x16K-8to1": _step(*[(1, 16 * K)] * 11, heads=(8, 1)),
    "attention-verify-2x32K-8to1": _step(*[(4, 32 * K)] * 2, heads=(8, 1)),
    "attention-64K-and-31x1K": _step((1, 64 * K), *[(1, K)] * 31, sm90=0.8),
    "attention-diffkv-8x16K": _step(
        *[(1, 16 * K)] * 8, heads=(64, 4), head_size=(192, 128), sm90=0.75
    ),
}


def workloads_of(model):
    for layer in model.attention:
        most_keys = _MOST_CACHE_BYTES // (2 * layer.heads[1] * sum(layer.head_size))
        for requests, context in (1, 128 * K), (32, 4 * K):
            context = min(context, model.max_len, most_keys // requests)
            case = attention_case(model, layer, [(1, context)] * requests)
            yield f"attention-{layer.name}-{requests}x{context}", workload(case)
