"""Lays the fused Q quantisation out as one engine step."""

import torch

from infercts import (
    IndexerQueries,
)
from infercts.harness.cases.checks import Mismatch, assert_within
from infercts.harness.cases.steps import Step
from reference.indexer_fp8 import scale_values
from reference.rounding import FP32_STEP
from suite.common.batching import (
    locate_row,
)
from suite.indexer.checks import assert_bytes, assert_codes
from suite.indexer.pool import as_values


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
        # Complements, so that a byte left unwritten cannot be right by chance.
        stale = as_values(~queries.values, queries.fp8)
        self.out = IndexerQueries(
            values=stage.input("values", stale, case.far == "output", writable=True),
            scales=None if queries.fp8 else stage.input("scales", ~queries.scales, writable=True),
            weights=stage.output("scaled weights", queries.weights.shape, torch.float32),
        )

    def launch(self, _):
        arguments = *self._inputs, self._weight_scale, self.out
        return self._backend.indexer_q_quantize(*arguments, **self._queries.case.form)

    def check(self, returned):
        """An operation that must allocate its outputs returns them."""
        if isinstance(returned, IndexerQueries):
            parts = returned.values, returned.scales, returned.weights
            got = (x if x is None else x.cpu() for x in parts)
        else:
            names = "values", "scales", "scaled weights"
            got = (self._stage.read(x) if x in self._stage.buffers else None for x in names)
        return check_queries(self._queries, IndexerQueries(*got), self._weight_scale)


def check_queries(right, got, weight_scale):
    def locate(index):
        return f"{locate_row(right.case.requests, index[0])}, head {index[1]}"

    want = right.weights.double() * weight_scale
    if right.fp8:
        is_fp8 = got.values.dtype == as_values(right.values, right.fp8).dtype
        if not is_fp8 or got.scales is not None:
            raise Mismatch(f"values must be {right.fp8}, and scales None")
        codes = got.values.view(torch.uint8)
        assert_codes("values", codes, right.values, right.leeway[0], right.fp8, locate)
        want = want * scale_values(right.scales)[..., 0]
    else:
        assert_bytes("scales", got.scales, right.scales, right.leeway[1], locate)
        assert_bytes("values", got.values, right.values, right.leeway[0], locate)
    # The scale may come as two factors, each rounded to fp32.
    return assert_within("weights", got.weights, want, 2 * FP32_STEP * want.abs(), locate)
