"""The latent family, timed."""

import torch

from infercts import AttentionBatch, Keys, Scoring
from infercts.backends.plain.latent_cache import fields
from infercts.harness.cases.steps import PlainStep
from reference import latent, latent_cache
from suite.common.batching import starts_of
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.latent.case import DenseCase, SparseCase
from suite.latent.checks import assert_answer
from suite.latent.merge import MergeCase
from suite.latent.step import Call

K = 1024
_CHECKED_HEADS = slice(-2, None)
_ENTRIES = 4  # that a request has in its second source, for each that a row reads


class _Timed(Call):
    def __init__(self, stage, case, context, tokens):
        super().__init__(stage, case, context)
        self._draws = DeviceDraws(stage)
        self.q = self._draws.normal(tokens, case.heads, case.head_size, dtype=torch.bfloat16)
        self.out = stage.unguarded((tokens, case.heads, latent.VALUE_SIZE), torch.bfloat16)
        sinks = self._draws.normal(case.heads) + 5 if case.sinks else None
        one = torch.ones((), device=stage.device) if case.fp8 else None
        self.scoring = Scoring(case.scale or case.head_size**-0.5, sinks=sinks, k_descale=one)

    def _cache(self, pages, size, format="plain"):
        draws, case = self._draws, self._case
        if format == "plain":
            cache = draws.normal(pages, size, case.head_size, dtype=torch.bfloat16)
            return (
                cache.to(getattr(torch, f"float8_{self._context.target.fp8}"))
                if case.fp8
                else cache
            )
        cache = self._stage.unguarded((pages, size, latent_cache.KEY_BYTES[format]), torch.uint8)
        codes, scales, rotary = fields(cache, format)
        codes.copy_((64 * draws.normal(*codes.shape)).to(torch.float8_e4m3fn).view(torch.uint8))
        exponents = draws.bytes(119, 123, *scales.shape)
        scales.copy_(exponents if format == "v4" else (exponents - 127.0).exp2())
        rotary.copy_(draws.normal(*rotary.shape))
        return cache

    def _assert_row(self, row, keys):
        """The last heads of one row, which sees all these keys."""
        q, sinks = self.q[row : row + 1, _CHECKED_HEADS].cpu().double(), self.scoring.sinks
        sinks = None if sinks is None else sinks[_CHECKED_HEADS].cpu().double()
        allowed = latent.Allowed(self._context.scope.roundings, 1.0 if self._case.fp8 else None, 8)
        answer = latent.sparse(q, [keys], self.scoring.scale, sinks, allowed)
        out = self.out[row : row + 1, _CHECKED_HEADS].cpu()
        assert_answer(answer, out, locate=lambda _: f"of the last heads of row {row}")


def _keys_of(cache, format, pages):
    """Those of whole pages, in float64 on the host."""
    pages = cache.view(torch.uint8)[pages.long()].cpu()
    return (
        pages.view(cache.dtype).double()
        if format == "plain"
        else latent_cache.decode(pages, format)
    )


class TimedDense(_Timed):
    def __init__(self, stage, case, context):
        new_tokens, lengths = zip(*case.requests, strict=True)
        super().__init__(stage, case, context, sum(new_tokens))
        table, pages = self._draws.block_table(lengths, case.page_size)
        self.cache = self._cache(pages, case.page_size)
        indices = self._draws.ints(starts_of(new_tokens).tolist()), self._draws.ints(lengths)
        self.batch = AttentionBatch(*indices, table, max(new_tokens), max(lengths))

    def check(self, _):
        assert_finite("out", self.out)
        for request in sample(len(self._case.requests)):
            length, size = self._case.requests[request][1], self._case.page_size
            keys = _keys_of(
                self.cache, "plain", self.batch.block_table[request, : -(-length // size)]
            )
            row = int(self.batch.query_start_loc[request + 1]) - 1
            self._assert_row(row, keys.flatten(0, 1)[:length])


class TimedSparse(_Timed):
    """With the order "window" the rows are one request's prefill, and else a decode each."""

    def __init__(self, stage, case, context):
        super().__init__(stage, case, context, case.rows)
        is_prefill, device = case.order == "window", stage.device
        row, self.sources = torch.arange(case.rows, device=device)[:, None], []
        for number, (_, k, size) in enumerate(case.sources):
            if number == 0 and case.format == "v4":  # the most recent keys
                picks = row * is_prefill + torch.arange(k, device=device)
            else:
                picks = self._draws.normal(case.rows, _ENTRIES * k * (1 + 3 * is_prefill)).topk(k)[
                    1
                ]
            stored = [int(picks.max()) + 1] * (1 if is_prefill else case.rows)
            table, pages = self._draws.block_table(stored, size)
            slots = table.expand(case.rows, -1).gather(1, picks // size) * size + picks % size
            cache, lengths = (
                self._cache(pages, size, case.format),
                self._draws.ints([k] * case.rows),
            )
            self.sources.append(Keys(cache, case.format, slots.int(), lengths))

    def check(self, _):
        assert_finite("out", self.out)
        for row in sample(len(self.q)):
            keys = []
            for source in self.sources:
                slots, size = source.slots[row].cpu().long(), source.cache.shape[1]
                pages, place = (slots // size).unique(return_inverse=True)
                keys.append(_keys_of(source.cache, source.format, pages)[place, slots % size])
            self._assert_row(row, torch.cat(keys))


def timed_merge(stage, case, context):
    draws, dtype = DeviceDraws(stage), getattr(torch, case.dtype)
    shape = case.tokens, case.heads, case.head_size
    parts = [x for _ in "ab" for x in (draws.normal(*shape, dtype=dtype), draws.normal(*shape[:2]))]
    out = stage.unguarded(shape, dtype)

    def check(_):
        assert_finite("out", out)
        rows = sample(case.tokens)
        answer = latent.merge(*(x[rows].cpu().double() for x in parts), dtype)
        assert_answer(answer, out[rows].cpu(), locate=lambda n: f"token {rows[n]}")

    return PlainStep(lambda: context.backend.merge_attention(*parts, out, None), check)


def _work(case, rows, keys, key_bytes, pairs):
    width = case.head_size + latent.VALUE_SIZE
    return Work(keys * key_bytes + 2 * rows * case.heads * width, 2 * pairs * case.heads * width)


def dense_workload(case, **must_reach):
    rows, keys = map(sum, zip(*case.requests, strict=True))
    pairs = sum(new * end - new * (new - 1) // 2 for new, end in case.requests)
    work = _work(case, rows, keys, case.head_size * (1 if case.fp8 else 2), pairs)
    return Workload(case, work, TimedDense, must_reach, "latent")


def sparse_workload(case, **must_reach):
    """A prefill's rows share their keys, so it is counted as reading only one row's."""
    k = case.lengths[0] + (case.second or (0,))[0]
    key_bytes = latent_cache.KEY_BYTES.get(case.format, case.head_size * (1 if case.fp8 else 2))
    keys = k * (1 if case.order == "window" else case.rows)
    work = _work(case, case.rows, keys, key_bytes, case.rows * k)
    return Workload(case, work, TimedSparse, must_reach, "sparse")


def _dense(*requests, heads=16, **must_reach):
    return dense_workload(DenseCase(requests=requests, heads=heads, head_size=576), **must_reach)


_V4 = SparseCase(lengths=(128,), second=(512,), format="v4", head_size=512, heads=64, sinks=True)
_V4 = _V4.but(k=128, second_k=512, second_page_size=64)

DENSE = {
    "latent-1x32K-16": _dense((1, 32 * K), sm90=0.25),
    "latent-32x8K-16": _dense(*[(1, 8 * K)] * 32, sm90=0.6),
    "latent-64K-and-31x1K-16": _dense((1, 64 * K), *[(1, K)] * 31, sm90=0.35),
    "latent-verify-16x8K-16": _dense(*[(4, 8 * K)] * 16, sm90=0.4),
    "latent-1x32K-128": _dense((1, 32 * K), heads=128),
    "latent-32x8K-128": _dense(*[(1, 8 * K)] * 32, heads=128, sm90=0.45),
}
SPARSE = {
    "sparse-1-64": sparse_workload(_V4.but(tokens=1)),
    "sparse-32-16": sparse_workload(_V4.but(tokens=32, heads=16)),
    "sparse-32-64": sparse_workload(_V4.but(tokens=32)),
    "sparse-128-64": sparse_workload(_V4.but(tokens=128), sm90=0.3),
    "sparse-prefill-2048-64": sparse_workload(_V4.but(tokens=2048, order="window"), sm90=0.3),
}
_CHUNK = MergeCase(tokens=8 * K, heads=16, head_size=128, dtype="bfloat16")
MERGE = {"merge-8192-16": Workload(_CHUNK, Work(8 * K * 16 * (3 * 256 + 8)), timed_merge)}
