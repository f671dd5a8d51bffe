"""From bf16 keys and queries to selected entries, through the backend's own writers."""

import torch

from infercts import (
    IndexerQueries,
    Planning,
    Selection,
)
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.steps import Step
from reference import indexer, indexer_fp8
from reference.mxfp4 import dequantize
from suite.common.drawing import Draws
from suite.common.operation import Scenario, one_step
from suite.indexer.checks import (
    assert_selection,
    stale_indices,
)
from suite.indexer.pool import Pool, as_values, layout_of, pack_pages, unwritten_entries
from suite.indexer.step import Batches

WRITERS = "indexer_k_store", "indexer_q_quantize"
ROTARY, EPS, LEAST_RECALL = 64, 1e-6, 0.99
# Writers of fp8 may round to bf16 on the way or not, which moves some codes by a step. So an entry
# counts as recalled within this fraction of its row's largest magnitude.
_FP8_SLACK = 2.0**-5


class Model:
    """Ordinary numbers, with a true rotation. Writers may round a few of them either way."""

    def __init__(self, case, seed, context):
        self.case, self.seed, self.fp8 = case, seed, case.fp8_on(context.target)
        draws, (_, ratio) = Draws(seed), case.layers[0]
        self.positions = torch.cat([torch.arange(end - new, end) for new, end in case.requests])
        self.k = [draws.normal(end, case.head_size).bfloat16() for _, end in case.requests]
        self.q = draws.normal(len(self.positions), case.heads, case.head_size).bfloat16()
        self.weights = draws.normal(len(self.positions), case.heads).float()
        self.norm = draws.uniform(0.5, 1.5, case.head_size).float()
        self.weight_scale = (case.heads * case.head_size) ** -0.5
        speeds = 10_000 ** -torch.linspace(0, 1, ROTARY // 2, dtype=torch.float64)
        angles = torch.arange(max(map(len, self.k)))[:, None] * speeds
        self.table = torch.cat([angles.cos(), angles.sin()], 1).float()

        table, rows = self.table.double(), [new for new, _ in case.requests]
        q = self._as_stored(self.q, table[self.positions, None])
        width, parts = max(map(len, self.k)) // ratio, []
        for k, queries, weights in zip(
            self.k, q.split(rows), self.weights.split(rows), strict=True
        ):
            last = k[ratio - 1 :: ratio]
            keys = self._as_stored(last, table[::ratio][: len(last)], self.norm.double())
            logits = indexer.logits(queries, weights.double() * self.weight_scale, keys)
            parts.append(torch.nn.functional.pad(logits, (0, width - len(keys))))
        self.scores = indexer.visible(torch.cat(parts), (self.positions + 1) // ratio)

    def _as_stored(self, x, cos_sin, norm=None):
        ready = indexer.prepared(x.double(), cos_sin, norm=norm, eps=EPS)
        if not self.fp8:
            return dequantize(*indexer.quantized(ready)[:2])
        scale = indexer_fp8.scale_range(ready, self.fp8)[1]
        return indexer_fp8.decode(indexer_fp8.encode(ready[0] / scale, self.fp8), self.fp8) * scale


class PipelineStep(Step):
    def __init__(self, stage, model, context):
        self._stage, self._model, self._context = stage, model, context
        case = self._case = model.case
        ratio, self._layout = case.layers[0][1], layout_of(case, context.target)
        batching, entries = Batches(stage, case, Draws(model.seed)), case.block // ratio
        empty = unwritten_entries(stage, model.seed, batching.pages, entries, case)
        pages = pack_pages(context.backend, stage.device, *empty, self._layout)
        pool = Pool(stage, [pages], far=True, writable=True, beside=pages[0].numel())
        batches, self.other_contents = batching.place([ratio], pool.first_page)
        self._cache, self._batch = pool.caches[0], batches[ratio]

        positions = [torch.arange(len(k)) for k in model.k]
        tables = (batching.table[batching.ids.index(n)] for n in range(len(positions)))
        slots = [
            (table[at // case.block].long() + pool.first_page) * entries + at % case.block // ratio
            for table, at in zip(tables, positions, strict=True)
        ]
        self.other_contents["slot_mapping"] = torch.full((sum(map(len, slots)),), -1)

        def padded(rows):
            return torch.cat([rows, rows.new_zeros(batching.rows - len(rows), *rows.shape[1:])])

        inputs = {
            "k": torch.cat(model.k),
            "k_positions": torch.cat(positions),
            "slot_mapping": torch.cat(slots),
            "q": padded(model.q),
            "positions": padded(model.positions),
            "weights": padded(model.weights),
            "cos_sin": model.table,
            "norm_weight": model.norm,
        }
        self._given = {name: stage.input(name, values) for name, values in inputs.items()}
        shape, values, scales = (
            (batching.rows, case.heads),
            as_values(empty[0], model.fp8),
            empty[1],
        )
        self._queries = IndexerQueries(
            values=stage.output("values", (*shape, values.shape[2]), values.dtype),
            scales=None
            if model.fp8
            else stage.output("scales", (*shape, scales.shape[2]), torch.uint8),
            weights=stage.output("scaled weights", shape, torch.float32),
        )
        self._out = stale_indices(stage, "out", batching.rows, case.k)

    def plan(self):
        arguments = self._queries, self._cache, self._layout, self._batch, Selection(self._case.k)
        planning = Planning(self._context.target, self._stage.workspace())
        return self._context.hook("plan_indexer", *arguments, planning)

    def launch(self, plan):
        backend, given, batch = self._context.backend, self._given, self._batch
        backend.indexer_k_store(
            given["k"], given["k_positions"], given["cos_sin"], given["norm_weight"], EPS,
            self._cache, self._layout, given["slot_mapping"], batch.ratio,
        )  # fmt: skip
        returned = backend.indexer_q_quantize(
            given["q"], given["positions"], given["cos_sin"], given["weights"],
            self._model.weight_scale, self._queries,
        )  # fmt: skip
        queries = returned if isinstance(returned, IndexerQueries) else self._queries
        arguments = queries, self._cache, self._layout, self._out, batch
        backend.indexer_layer(*arguments, Selection(self._case.k), "dense", plan)

    def check(self, _):
        scores = self._model.scores
        picked = self._stage.read("out")[: len(scores)]
        # With all scores equal, any distinct visible entries pass.
        assert_selection(
            "out", picked, torch.zeros_like(scores), scores > -torch.inf, "row {}".format
        )
        least = scores.topk(self._case.k).values[:, -1:]
        if self._model.fp8:
            least -= _FP8_SLACK * scores.nan_to_num(neginf=0).abs().amax(1, keepdim=True)
        recall = float((scores.gather(1, picked.long()) >= least).double().mean())
        if recall < LEAST_RECALL:
            raise Mismatch(f"the mean recall is {recall:.4f}, below {LEAST_RECALL}")


PIPELINE = Scenario(
    name="indexer_layer",
    problem=Model,
    steps=one_step(PipelineStep),
    also_calls=dict.fromkeys(WRITERS, lambda case: case.needs),
)
