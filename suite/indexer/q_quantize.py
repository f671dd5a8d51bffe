"""Lays the fused Q quantisation out as one engine step."""

import torch

from infercts import (
    IndexerQueries,
)
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.steps import Step
from reference.rounding import FP32_STEP
from suite.common.batching import (
    locate_row,
)
from suite.indexer.checks import (
    assert_bytes,
    bits_that_count,
)


class QueryStep(Step):
    def __init__(self, stage, queries, context):
        self._stage, self._queries, self._backend = stage, queries, context.backend
        case = queries.case
        self._weight_scale = (case.head_size * case.heads) ** -0.5
        self._inputs = (
            stage.input("q", queries.x, far=case.far == "input"),
            stage.input("positions", case.positions),
            queries.place_table(stage),
            stage.input("weights", queries.weights),
        )
        self.out = IndexerQueries(
            # Complements, so that a byte left unwritten cannot be right by chance.
            values=stage.input("values", ~queries.values, case.far == "output", writable=True),
            scales=stage.input("scales", ~queries.scales, writable=True),
            weights=stage.output("scaled weights", queries.weights.shape, torch.float32),
        )

    def launch(self, _):
        return self._backend.indexer_q_quantize(*self._inputs, self._weight_scale, self.out)

    def check(self, returned):
        """An operation that must allocate its outputs returns them."""
        queries = self._queries
        if isinstance(returned, IndexerQueries):
            got = [x.cpu() for x in (returned.values, returned.scales, returned.weights)]
        else:
            got = [self._stage.read(name) for name in ("values", "scales", "scaled weights")]
        value_bits, scale_bits = bits_that_count(queries.values, queries.scales)

        def locate(index):
            return f"{locate_row(queries.case.requests, index[0])}, head {index[1]}"

        assert_bytes("scales", got[1], queries.scales, scale_bits, locate)
        assert_bytes("values", got[0], queries.values, value_bits, locate)
        want = queries.weights.double() * self._weight_scale
        # The scale may come as two factors, each rounded to fp32.
        return assert_within("weights", got[2], want, 2 * FP32_STEP * want.abs(), locate)
