"""Paged attention, timed."""

from functools import partial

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
        stored = getattr(torch, f"float8_{context.target.fp8}") if case.fp8 else dtype
        q = draws.normal(sum(new_tokens), heads, case.sizes[0], dtype=dtype)
        self.q = q.to(stored) if case.fp8_queries else q
        pool = draws.normal(pages, case.page_size, kv_heads, sum(case.sizes), dtype=dtype)
        self._pages = pool.to(stored).split(case.sizes, 3)
        self.k_cache, self.v_cache = context.hook("pack_kv_cache", *self._pages) or self._pages
        self.out = stage.unguarded((len(self.q), heads, case.sizes[1]), dtype)
        indices = draws.ints(starts_of(new_tokens).tolist()), draws.ints(lengths), table
        self.batch = AttentionBatch(*indices, max(new_tokens), max(lengths))
        sinks = draws.normal(heads, dtype=dtype).float() if case.sinks else None
        one = torch.ones((), device=stage.device) if case.fp8 else None
        scale = case.scale or case.sizes[0] ** -0.5
        self.scoring = Scoring(
            scale,
            case.window,
            case.softcap,
            sinks,
            one,
            one,
            one if case.fp8_queries else None,
            case.chunk,
        )

    def check(self, _):
        assert_finite("out", self.out)
        case, (heads, kv_heads), sinks = self._case, self._case.heads, self.scoring.sinks
        group = heads // kv_heads
        allowed = allowances(self._context.scope, self.scoring.v_descale, case.fp8_queries)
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
            q = self.q[rows].cpu().double()[:, own]
            answer = attention(q, *keys, self.out.dtype, *scoring, chunk=case.chunk, **allowed)
            assert_within(f"request {request}'s out", self.out[rows, own].cpu(), *answer)


def workload(case, group=None, **must_reach):
    """The floor counts each visible key once, q and out, and the visible (query, key) pairs."""
    (heads, kv_heads), (k_size, v_size), keys, pairs = case.heads, case.sizes, 0, 0
    for new, end in case.requests:
        keys += end - case.first_visible(end - new)
        pairs += sum(at + 1 - case.first_visible(at) for at in range(end - new, end))
    row_bytes = k_size * (1 if case.fp8_queries else 2) + 2 * v_size
    moved = keys * kv_heads * (k_size + v_size) * (1 if case.fp8 else 2)
    moved += sum(new for new, _ in case.requests) * heads * row_bytes
    work = Work(moved, 2 * pairs * heads * (k_size + v_size), "fp8" if case.fp8_queries else "bf16")
    return Workload(case, work, TimedAttention, must_reach, group)


def _step(*requests, heads=(32, 8), head_size=128, group=None, sm90=0.35, **fields):
    case = AttentionCase(requests=requests, heads=heads, head_size=head_size, **fields)
    return workload(case, group, **({"sm90": sm90} if sm90 else {}))


_serving = partial(_step, group="attention-serving", sm90=0.5)
_prefill = partial(_step, group="attention-prefill", sm90=0.4)
_fp8 = partial(_serving, *[(1, 8 * K)] * 32, fp8=True)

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
    "attention-mixed-64K-31x4K-and-256": _serving((1, 64 * K), *[(1, 4 * K)] * 31, (256, 256)),
    "attention-mixed-4x32K-and-32": _serving(*[(1, 32 * K)] * 4, (32, 32 * K), heads=(16, 2)),
    "attention-mixed-100x2K-and-512": _serving(*[(1, 2 * K)] * 100, (512, 8 * K), sm90=None),
    "attention-mixed-fp8-queries-16x4K-and-512": _serving(
        *[(1, 4 * K)] * 16, (512, 8 * K), fp8=True, fp8_queries=True, sm90=None
    ),
    "attention-verify-40x2560": _serving(*[(3, 2560)] * 40, heads=(96, 8)),
    "attention-fp8-cache-32x8K": _fp8(),
    "attention-fp8-queries-32x8K": _fp8(sm90=None, fp8_queries=True),
    "attention-fp8-queries-32x8K-64": _fp8(
        sm90=None, fp8_queries=True, heads=(64, 8), head_size=64
    ),
    "attention-prefill-8K": _prefill((8 * K, 8 * K)),
    "attention-prefill-2K-over-32K": _prefill((2 * K, 32 * K)),
    "attention-prefill-16x500": _prefill(*[(500, 500)] * 16, sm90=None),
    "attention-prefill-4K-64": _prefill((4 * K, 4 * K), heads=(64, 8), head_size=64, sm90=None),
    "attention-prefill-4K-window-256": _prefill(
        (4 * K, 4 * K), heads=(16, 8), head_size=256, window=K
    ),
}


def workloads_of(model):
    for layer in model.attention:
        most_keys = _MOST_CACHE_BYTES // (2 * layer.heads[1] * sum(layer.head_size))
        for requests, context in (1, 128 * K), (32, 4 * K):
            context = min(context, model.max_len, most_keys // requests)
            case = attention_case(model, layer, [(1, context)] * requests)
            yield f"attention-{layer.name}-{requests}x{context}", workload(case)
