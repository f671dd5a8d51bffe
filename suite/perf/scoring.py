"""The indexer's logits, its top-k, and a dense layer of both, timed."""

import torch

from infercts import IndexerBatch, IndexerQueries, PageLayout, Selection
from infercts.harness.cases.checks import assert_within
from reference import indexer
from reference.mxfp4 import dequantize
from reference.selection import LAYER_TOLERANCE
from suite.drawing import inside, outside
from suite.indexer.case import USUAL_K, IndexerCase
from suite.indexer.checks import assert_selection
from suite.indexer.pool import BLOCKS, pack_pages, usual_layout
from suite.perf.workload import Workload, assert_finite, sample


class Topk(Workload, frozen=True, kw_only=True):
    rows: int
    width: int
    k: int
    operation = "topk"

    def outside(self, scope):
        return outside(scope, ["any-k"] * (self.k not in USUAL_K))

    @property
    def lengths(self):
        """Spread over the upper half of the width."""
        return [self.width - row * 7919 % (self.width // 2) for row in range(self.rows)]

    @property
    def work(self):
        return 4 * (sum(self.lengths) + self.rows * self.k), 0

    def prepare(self, bench):
        logits, lengths = bench.normal(self.rows, self.width), bench.ints(self.lengths)
        out = bench.unwritten(self.rows, self.k, dtype=torch.int32)

        def check(_):
            rows = sample(self.rows)
            eligible = torch.arange(self.width) < lengths[rows, None].cpu()
            assert_selection("out", out[rows].cpu(), logits[rows].cpu(), eligible, rows.__getitem__)

        return lambda: bench.backend.topk(logits, lengths, out), check


class Logits(Workload, frozen=True, kw_only=True):
    requests: int
    new: int
    context: int
    heads: int = 32
    head_size: int = 128
    k: int | None = None  # with it, a dense layer

    @property
    def _case(self):
        return IndexerCase(
            requests=((self.new, self.context),) * self.requests,
            layers=(("dense" if self.k else "logits", 1),),
            heads=self.heads,
            head_size=self.head_size,
            k=self.k or USUAL_K[0],
        )

    @property
    def operation(self):
        return self._case.operation

    @property
    def is_captured(self):
        return bool(self._case.decodes)

    def outside(self, scope):
        return self._case.but(block=inside(BLOCKS, scope.page_sizes)[0]).outside(scope)

    @property
    def work(self):
        scores = self.requests * sum(range(self.context - self.new + 1, self.context + 1))
        keys = self.requests * self.context * (self.head_size // 2 + self.head_size // 32)
        written = self.requests * self.new * self.k if self.k else scores
        return keys + 4 * written, scores * 2 * self.heads * self.head_size

    def _mxfp4(self, bench, *shape):
        size = self.head_size
        return bench.bytes(0, 256, *shape, size // 2), bench.bytes(122, 130, *shape, size // 32)

    def prepare(self, bench):
        backend, rows, context = bench.backend, self.requests * self.new, self.context
        block = inside(BLOCKS, bench.scope.page_sizes)[0]
        layout = PageLayout(usual_layout(bench.rig, bench.scope), self.heads)
        table, pages = bench.shuffled_table([context] * self.requests, block)
        keys = self._mxfp4(bench, pages, block)
        cache = pack_pages(backend, bench.device, *keys, layout).to(bench.device)
        q = *self._mxfp4(bench, rows, self.heads), bench.normal(rows, self.heads)
        ends = bench.ints([*range(context - self.new + 1, context + 1)] * self.requests)
        starts, lengths = (
            bench.ints(range(0, rows + 1, self.new)),
            bench.ints([context] * self.requests),
        )
        batch = IndexerBatch(starts, lengths, table, ends, 1, self._case.decodes, self.new, context)
        selection, common = self.k and Selection(self.k), (IndexerQueries(*q), cache, layout)
        step = bench.planned("plan_indexer", *common, batch, selection)
        out = bench.unwritten(
            rows, self.k or context, dtype=torch.int32 if self.k else torch.float32
        )

        def launch():
            if selection:
                backend.indexer_layer(*common, out, batch, selection, "dense", step)
            else:
                backend.indexer_logits(*common, out, batch, step)

        def check(_):
            assert_finite("out", out[:, : context - self.new + 1])
            for row in sample(rows):
                values, scales, weights = (x[row, None].cpu() for x in q)
                seen = (x[table[row // self.new]].flatten(0, 1)[: ends[row]].cpu() for x in keys)
                operands = dequantize(values, scales), weights.double(), dequantize(*seen)
                want, got = indexer.logits(*operands), out[row, None].cpu()
                if selection:
                    every = torch.ones_like(want, dtype=torch.bool)
                    assert_selection(f"row {row} of out", got, want, every, str, LAYER_TOLERANCE)
                else:
                    bound = indexer.logits_bound(*operands)
                    assert_within(f"row {row} of out", got[:, : want.shape[1]], want, bound)

        return launch, check
