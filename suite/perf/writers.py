"""The indexer's K store and Q quantisation, timed. A few tokens with known bytes are repeated."""

from functools import cache

import torch

from infercts import IndexerQueries, PageLayout
from infercts.harness.cases.stage import Stage
from suite.drawing import inside
from suite.indexer.checks import assert_bytes, bits_that_count
from suite.indexer.pool import BLOCKS, pack_pages
from suite.indexer.writers import MODEL_HEADS, Vectors, WriterCase
from suite.perf.workload import Workload, sample

_DISTINCT = 16
_CASE = WriterCase(requests=((_DISTINCT, _DISTINCT),), head_size=128)
_ROW_BYTES, _ENTRY_BYTES, _TABLE_BYTES = 2 * 128, 68, 4 * _CASE.rotary


@cache
def _vectors(are_keys):
    return Vectors(_CASE, 0, are_keys=are_keys)


class _Writer(Workload, frozen=True, kw_only=True):
    tokens: int

    def outside(self, scope):
        return _CASE.but(block=inside(BLOCKS, scope.page_sizes)[0]).outside(scope)

    def _repeated(self, bench, tensor):
        return torch.cat([tensor.to(bench.device)] * (self.tokens // _DISTINCT))

    def _inputs(self, bench, vectors):
        """The vectors, their positions, and the table."""
        table = vectors.place_table(Stage(frozenset(), torch.device("cpu"), 0))
        positions = torch.arange(self.tokens, device=bench.device)
        return self._repeated(bench, vectors.x), positions, self._repeated(bench, table)


class KStore(_Writer, frozen=True, kw_only=True):
    operation = "indexer_k_store"

    @property
    def work(self):
        return self.tokens * (_ROW_BYTES + _TABLE_BYTES + 16 + _ENTRY_BYTES), 0

    def prepare(self, bench):
        keys, case = _vectors(are_keys=True), _CASE.settled(bench.rig, bench.scope)
        layout, (k, positions, table) = (
            PageLayout(case.layout, MODEL_HEADS),
            self._inputs(bench, keys),
        )
        pages, count = bench.shuffled_table([self.tokens], case.block)
        slots = pages[0, positions // case.block] * case.block + positions % case.block
        want, counting = (
            pack_pages(
                bench.backend, bench.device,
                *(x.repeat(case.block // _DISTINCT, 1)[None] for x in parts), layout,
            )
            for parts in ((keys.values, keys.scales), bits_that_count(keys.values, keys.scales))
        )  # fmt: skip
        cache = (~want).to(bench.device).repeat(count, 1, 1)
        arguments = (
            k,
            positions,
            table,
            keys.norm.to(bench.device),
            case.eps,
            cache,
            layout,
            slots,
            1,
        )

        def check(_):
            for page in sample(count):
                assert_bytes(f"page {page}", cache[page, None].cpu(), want, counting)

        return lambda: bench.backend.indexer_k_store(*arguments), check


class QQuantize(_Writer, frozen=True, kw_only=True):
    operation = "indexer_q_quantize"

    @property
    def work(self):
        return self.tokens * (MODEL_HEADS * (_ROW_BYTES + _ENTRY_BYTES + 8) + _TABLE_BYTES), 0

    def prepare(self, bench):
        queries = _vectors(are_keys=False)
        wanted = queries.values, queries.scales
        weights = self._repeated(bench, queries.weights)
        out = IndexerQueries(
            *(self._repeated(bench, ~x) for x in wanted), torch.empty_like(weights)
        )
        arguments = *self._inputs(bench, queries), weights, 1.0, out

        def check(returned):
            got = returned if isinstance(returned, IndexerQueries) else out
            parts = zip((got.values, got.scales), wanted, bits_that_count(*wanted), strict=True)
            for written, want, counting in parts:
                for repeat in sample(self.tokens // _DISTINCT):
                    assert_bytes("out", written.split(_DISTINCT)[repeat].cpu(), want, counting)

        return lambda: bench.backend.indexer_q_quantize(*arguments), check
