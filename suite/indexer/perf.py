"""The indexer's operations, timed."""

import torch

from infercts import (
    IndexerBatch,
    IndexerQueries,
    Planning,
    Selection,
)
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step
from reference.indexer_fp8 import scale_bytes
from reference.selection import LAYER_TOLERANCE
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.indexer.case import DENSE, LOGITS_ALONE, USUAL_K, IndexerCase
from suite.indexer.checks import assert_like, assert_selection, own_logits
from suite.indexer.lattice import lattice
from suite.indexer.pool import as_values, layout_of, pack_pages
from suite.indexer.problem import bound_of, logits_of
from suite.indexer.q_quantize import check_queries
from suite.indexer.quantize import QuantizeCase
from suite.indexer.topk import TopkCase
from suite.indexer.vectors import MODEL_HEADS, QueryCase, StoreCase, Vectors

_DISTINCT_TOKENS = 16
_ROW_BYTES, _TABLE_BYTES = 2 * 128, 4 * 64


class TimedTopk(Step):
    def __init__(self, stage, case, context):
        self._backend, draws, rows = context.backend, DeviceDraws(stage), len(case.lengths)
        out = stage.unguarded((rows, case.k), torch.int32)
        self._arguments = draws.normal(rows, case.width), draws.ints(case.lengths), out

    def launch(self, _):
        self._backend.topk(*self._arguments)

    def check(self, _):
        rows = sample(len(self._arguments[0]))
        logits, lengths, out = (x[rows].cpu() for x in self._arguments)
        eligible = torch.arange(logits.shape[1]) < lengths[:, None]
        assert_selection("out", out, logits, eligible, rows.__getitem__)


class TimedScoring(Step):
    """Logits, or a dense layer, for requests that are all alike."""

    def __init__(self, stage, case, context):
        self._stage, self._case, self._context, draws = stage, case, context, DeviceDraws(stage)
        (new, end), requests, size = case.requests[0], len(case.requests), case.head_size
        rows, layout = requests * new, layout_of(case, context.target)

        def mxfp4(*shape):
            return draws.bytes(0, 256, *shape, size // 2), draws.bytes(122, 130, *shape, size // 32)

        table, pages = draws.block_table([end] * requests, case.block)
        weights, self._fp8 = draws.normal(rows, case.heads), layout.fp8
        if layout.fp8:
            k, k_size = lattice(draws, layout.fp8, pages, case.block, size)
            q, q_size = lattice(draws, layout.fp8, rows, case.heads, size)
            self._keys, self._q = (
                (k, scale_bytes(1 / k_size)),
                (q, None, weights.div_(q_size[..., 0])),
            )
        else:
            self._keys, self._q = mxfp4(pages, case.block), (*mxfp4(rows, case.heads), weights)
        cache = pack_pages(context.backend, stage.device, *self._keys, layout).to(stage.device)
        self._operands = (
            IndexerQueries(as_values(self._q[0], layout.fp8), *self._q[1:]),
            cache,
            layout,
        )
        starts, lengths = draws.ints(range(0, rows + 1, new)), draws.ints([end] * requests)
        ends = draws.ints([*range(end - new + 1, end + 1)] * requests)
        self._batch = IndexerBatch(starts, lengths, table, ends, 1, case.decodes, new, end)
        self._selection = Selection(case.k) if case.layers == DENSE else None
        width, dtype = (case.k, torch.int32) if self._selection else (end, torch.float32)
        self._out = stage.unguarded((rows, width), dtype)

    def plan(self):
        planning = Planning(self._context.target, self._stage.workspace())
        arguments = *self._operands, self._batch, self._selection, planning
        return self._context.hook("plan_indexer", *arguments)

    def launch(self, plan):
        backend, common = self._context.backend, (*self._operands, self._out, self._batch)
        if self._selection:
            backend.indexer_layer(*common, self._selection, "dense", plan)
            return None
        return own_logits(backend.indexer_logits(*common, plan), self._operands[2])

    def check(self, returned):
        (new, end), batch = self._case.requests[0], self._batch
        out = self._out if returned is None else returned
        assert_like("the logits", out, self._out)
        assert_finite("out", out[:, : end - new + 1])
        for row in sample(len(self._out)):
            *queries, got = (x if x is None else x[row, None].cpu() for x in (*self._q, out))
            pages = (x[batch.block_table[row // new]] for x in self._keys)
            operands = queries, [x.flatten(0, 1)[: batch.ends[row]].cpu() for x in pages], self._fp8
            want = logits_of(*operands)
            if self._selection:
                every = torch.ones_like(want, dtype=torch.bool)
                assert_selection(f"row {row} of out", got, want, every, str, LAYER_TOLERANCE)
            else:
                bound = bound_of(*operands)
                assert_within(f"row {row} of out", got[:, : want.shape[1]], want, bound)


class TimedQueries(Step):
    """A few tokens with known bytes, repeated."""

    def __init__(self, stage, case, context):
        self._backend, tokens = context.backend, len(case.positions)
        few = self._few = Vectors(case.but(requests=((_DISTINCT_TOKENS,) * 2,)), 0, context)

        def repeated(x):
            whole = stage.unguarded((tokens // len(x), *x.shape), x.dtype)
            return whole.copy_(x.to(stage.device)).flatten(0, 1)

        table = few.place_table(Stage(frozenset(), torch.device("cpu"), 0))
        positions = case.positions.to(stage.device)
        self._inputs = repeated(few.x), positions, repeated(table), repeated(few.weights)
        self._out = IndexerQueries(
            values=as_values(repeated(~few.values), few.fp8),
            scales=None if few.fp8 else repeated(~few.scales),
            weights=repeated(few.weights * 0),
        )

    def launch(self, _):
        return self._backend.indexer_q_quantize(
            *self._inputs, 1.0, self._out, **self._few.case.form
        )

    def check(self, returned):
        got = returned if isinstance(returned, IndexerQueries) else self._out
        for repeat in sample(len(got.values) // _DISTINCT_TOKENS):
            rows = slice(repeat * _DISTINCT_TOKENS, (repeat + 1) * _DISTINCT_TOKENS)
            parts = (
                x if x is None else x[rows].cpu() for x in (got.values, got.scales, got.weights)
            )
            check_queries(self._few, IndexerQueries(*parts), 1.0)


def _entry_bytes(cache, head_size=128):
    return head_size + 4 if cache == "fp8" else head_size // 2 + head_size // 32


def _group(operation, cache):
    return f"{operation}-fp8" if cache == "fp8" else None


def topk(rows, width, k, **must_reach):
    """The rows' lengths are spread over the upper half of the width."""
    lengths = tuple(width - row * 7919 % (width // 2) for row in range(rows))
    case = TopkCase(lengths=lengths, width=width, k=k)
    return Workload(case, Work(4 * (sum(lengths) + rows * k)), TimedTopk, must_reach)


def scoring(
    requests, new, end, k=None, heads=MODEL_HEADS, head_size=128, cache="mxfp4", **must_reach
):
    """With k it is a dense layer, and else the logits."""
    fields = {"heads": heads, "head_size": head_size, "k": k or USUAL_K[0], "cache": cache}
    case = IndexerCase(
        requests=((new, end),) * requests, layers=DENSE if k else LOGITS_ALONE, **fields
    )
    scores = requests * sum(range(end - new + 1, end + 1))
    keys = requests * end * _entry_bytes(cache, head_size)
    written = requests * new * k if k else scores
    work = Work(keys + 4 * written, scores * 2 * heads * head_size, cache.removeprefix("mx"))
    group = _group(case.operation, cache)
    return Workload(case, work, TimedScoring, must_reach, group)


def k_store(tokens, cache="mxfp4", **must_reach):
    case = StoreCase(requests=((tokens, tokens),), head_size=128, cache=cache)
    work = Work(tokens * (_ROW_BYTES + _TABLE_BYTES + 16 + _entry_bytes(cache)))
    return Workload(case, work, None, must_reach, _group("indexer_k_store", cache))


def q_quantize(tokens, cache="mxfp4", turns="last-pairs", **must_reach):
    case = QueryCase(requests=((tokens, tokens),), head_size=128, cache=cache, turns=turns)
    written = 128 if cache == "fp8" else _entry_bytes(cache)
    work = Work(tokens * (MODEL_HEADS * (_ROW_BYTES + written + 8) + _TABLE_BYTES))
    return Workload(case, work, TimedQueries, must_reach, _group("indexer_q_quantize", cache))


def quantize(rows, **must_reach):
    work = Work(rows * (_ROW_BYTES + _entry_bytes("mxfp4")))
    return Workload(QuantizeCase(shape=(rows, 128)), work, must_reach=must_reach)
