"""The indexer's operations, timed."""

from functools import cache

import torch

from infercts import (
    IndexerBatch,
    IndexerQueries,
    PageLayout,
    Planning,
    Selection,
)
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step
from reference import indexer
from reference.mxfp4 import dequantize
from reference.selection import LAYER_TOLERANCE
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.indexer.case import DENSE, LOGITS_ALONE, USUAL_K, IndexerCase
from suite.indexer.checks import (
    assert_bytes,
    assert_selection,
    bits_that_count,
)
from suite.indexer.pool import pack_pages
from suite.indexer.quantize import QuantizeCase
from suite.indexer.topk import TopkCase
from suite.indexer.vectors import MODEL_HEADS, QueryCase, StoreCase, Vectors

_DISTINCT_TOKENS = 16
_ROW_BYTES, _ENTRY_BYTES, _TABLE_BYTES = 2 * 128, 68, 4 * 64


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
        rows, layout = requests * new, PageLayout(case.layout, case.heads)

        def mxfp4(*shape):
            return draws.bytes(0, 256, *shape, size // 2), draws.bytes(122, 130, *shape, size // 32)

        table, pages = draws.block_table([end] * requests, case.block)
        self._keys = mxfp4(pages, case.block)
        self._q = *mxfp4(rows, case.heads), draws.normal(rows, case.heads)
        cache = pack_pages(context.backend, stage.device, *self._keys, layout).to(stage.device)
        self._operands = IndexerQueries(*self._q), cache, layout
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
        else:
            backend.indexer_logits(*common, plan)

    def check(self, _):
        (new, end), batch = self._case.requests[0], self._batch
        assert_finite("out", self._out[:, : end - new + 1])
        for row in sample(len(self._out)):
            values, scales, weights, got = (x[row, None].cpu() for x in (*self._q, self._out))
            pages = (x[batch.block_table[row // new]] for x in self._keys)
            seen = (x.flatten(0, 1)[: batch.ends[row]].cpu() for x in pages)
            operands = dequantize(values, scales), weights.double(), dequantize(*seen)
            want = indexer.logits(*operands)
            if self._selection:
                every = torch.ones_like(want, dtype=torch.bool)
                assert_selection(f"row {row} of out", got, want, every, str, LAYER_TOLERANCE)
            else:
                bound = indexer.logits_bound(*operands)
                assert_within(f"row {row} of out", got[:, : want.shape[1]], want, bound)


@cache
def _few_queries():
    return Vectors(QueryCase(requests=((_DISTINCT_TOKENS,) * 2,), head_size=128), 0, None)


class TimedQueries(Step):
    """A few tokens with known bytes, repeated."""

    def __init__(self, stage, case, context):
        self._backend, few, tokens = context.backend, _few_queries(), len(case.positions)

        def repeated(x):
            whole = stage.unguarded((tokens // len(x), *x.shape), x.dtype)
            return whole.copy_(x.to(stage.device)).flatten(0, 1)

        table = few.place_table(Stage(frozenset(), torch.device("cpu"), 0))
        positions = case.positions.to(stage.device)
        self._inputs = repeated(few.x), positions, repeated(table), repeated(few.weights)
        self._out = IndexerQueries(*map(repeated, (~few.values, ~few.scales, few.weights * 0)))

    def launch(self, _):
        return self._backend.indexer_q_quantize(*self._inputs, 1.0, self._out)

    def check(self, returned):
        got = returned if isinstance(returned, IndexerQueries) else self._out
        wanted = _few_queries().values, _few_queries().scales
        parts = zip((got.values, got.scales), wanted, bits_that_count(*wanted), strict=True)
        for written, want, counting in parts:
            repeats = written.split(_DISTINCT_TOKENS)
            for n in sample(len(repeats)):
                assert_bytes("out", repeats[n].cpu(), want, counting)


def topk(rows, width, k, **must_reach):
    """The rows' lengths are spread over the upper half of the width."""
    lengths = tuple(width - row * 7919 % (width // 2) for row in range(rows))
    case = TopkCase(lengths=lengths, width=width, k=k)
    return Workload(case, Work(4 * (sum(lengths) + rows * k)), TimedTopk, must_reach)


def scoring(requests, new, end, k=None, heads=MODEL_HEADS, head_size=128, **must_reach):
    """With k it is a dense layer, and else the logits."""
    fields = {"heads": heads, "head_size": head_size, "k": k or USUAL_K[0]}
    case = IndexerCase(
        requests=((new, end),) * requests, layers=DENSE if k else LOGITS_ALONE, **fields
    )
    scores = requests * sum(range(end - new + 1, end + 1))
    keys = requests * end * (head_size // 2 + head_size // 32)
    written = requests * new * k if k else scores
    work = Work(keys + 4 * written, scores * 2 * heads * head_size, "fp4")
    return Workload(case, work, TimedScoring, must_reach)


def k_store(tokens, **must_reach):
    work = Work(tokens * (_ROW_BYTES + _TABLE_BYTES + 16 + _ENTRY_BYTES))
    return Workload(StoreCase(requests=((tokens, tokens),), head_size=128), work, None, must_reach)


def q_quantize(tokens, **must_reach):
    case = QueryCase(requests=((tokens, tokens),), head_size=128)
    work = Work(tokens * (MODEL_HEADS * (_ROW_BYTES + _ENTRY_BYTES + 8) + _TABLE_BYTES))
    return Workload(case, work, TimedQueries, must_reach)


def quantize(rows):
    return Workload(QuantizeCase(shape=(rows, 128)), Work(rows * (_ROW_BYTES + _ENTRY_BYTES)))
