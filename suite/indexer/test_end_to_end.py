"""From bf16 keys and queries to selected entries, through the backend's own writers."""

from functools import cache, partial

import pytest
import torch

from infercts import IndexerQueries, PageLayout, Planning, Selection
from infercts.harness.cases.checks import Mismatch
from reference import indexer
from reference.mxfp4 import dequantize
from suite.drawing import Draws
from suite.indexer.case import DENSE, IndexerCase
from suite.indexer.checks import assert_selection, stale_indices
from suite.indexer.pool import Pool, pack_pages, unwritten_entries, usual_layout
from suite.indexer.step import Batches, conditions_of
from suite.naming import named

pytestmark = pytest.mark.indexer

WRITERS = "indexer_k_store", "indexer_q_quantize"
ROTARY, EPS, LEAST_RECALL = 64, 1e-6, 0.99


class Model:
    """Ordinary numbers, with a true rotation. Writers may round a few of them either way."""

    def __init__(self, case, seed):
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
        q = self._as_stored((self.q.double(),) * 2, table[self.positions, None])
        width, parts = max(map(len, self.k)) // ratio, []
        for k, queries, weights in zip(
            self.k, q.split(rows), self.weights.split(rows), strict=True
        ):
            last = k[ratio - 1 :: ratio].double()
            normal = indexer.normalized(last, self.norm.double(), EPS)
            keys = self._as_stored(normal, table[::ratio][: len(last)])
            logits = indexer.logits(queries, weights.double() * self.weight_scale, keys)
            parts.append(torch.nn.functional.pad(logits, (0, width - len(keys))))
        self.scores = indexer.visible(torch.cat(parts), (self.positions + 1) // ratio)

    @staticmethod
    def _as_stored(x, cos_sin):
        return dequantize(*indexer.quantized(indexer.rotated(x, cos_sin))[:2])


class Pipeline:
    def __init__(self, stage, case, model, rig):
        self._stage, self._case, self._model, self._rig = stage, case, model, rig
        ratio, self._layout = case.layers[0][1], PageLayout(case.layout, case.heads)
        seating, entries = Batches(stage, case, Draws(rig.seed)), case.block // ratio
        empty = unwritten_entries(stage, rig.seed, seating.pages, entries, case.head_size)
        pages = pack_pages(rig.backend, stage.device, *empty, self._layout)
        pool = Pool(stage, [pages], far=True, writable=True, beside=pages[0].numel())
        batches, self.earlier = seating.place([ratio], pool.first_page)
        self._cache, self._batch = pool.caches[0], batches[ratio]

        positions = [torch.arange(len(k)) for k in model.k]
        tables = (seating.table[seating.seats.index(n)] for n in range(len(positions)))
        slots = [
            (table[at // case.block].long() + pool.first_page) * entries + at % case.block // ratio
            for table, at in zip(tables, positions, strict=True)
        ]
        self.earlier["slot_mapping"] = torch.full((sum(map(len, slots)),), -1)

        def padded(rows):
            return torch.cat([rows, rows.new_zeros(seating.rows - len(rows), *rows.shape[1:])])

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
        shape = seating.rows, case.heads
        self._queries = IndexerQueries(
            values=stage.output("values", (*shape, case.head_size // 2), torch.uint8),
            scales=stage.output("scales", (*shape, case.head_size // 32), torch.uint8),
            weights=stage.output("scaled weights", shape, torch.float32),
        )
        self._out = stale_indices(stage, "out", seating.rows, case.k)

    def plan(self):
        if not hasattr(self._rig.backend, "plan_indexer"):
            return None
        arguments = self._queries, self._cache, self._layout, self._batch, Selection(self._case.k)
        planning = Planning(self._rig.target, self._stage.workspace())
        return self._rig.backend.plan_indexer(*arguments, planning)

    def launch(self, plan):
        backend, given, batch = self._rig.backend, self._given, self._batch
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
        recall = float((scores.gather(1, picked.long()) >= least).double().mean())
        if recall < LEAST_RECALL:
            raise Mismatch(f"the mean recall is {recall:.4f}, below {LEAST_RECALL}")


def check_pipeline(rig, case, smaller=None):
    scopes = [rig.scope(operation) for operation in (*WRITERS, "indexer_layer")]
    case = case.but(layout=usual_layout(rig, *scopes)).settled(rig, scopes[-1])
    rig.require_in_scope(dict.fromkeys(what for scope in scopes for what in case.outside(scope)))
    model, conditions = cache(lambda: Model(case, rig.seed)), conditions_of(case)
    for writer in WRITERS:
        conditions = rig.run.backend.allowed(writer, conditions)

    def attempt(stage):
        step = Pipeline(stage, case, model(), rig)
        return stage.run(step.launch, step.check, plan=step.plan, earlier=step.earlier)

    instead = smaller and partial(check_pipeline, rig, smaller)
    rig.trial(case, attempt, conditions, large=smaller is not None, smaller=instead)


@pytest.mark.parametrize("block", [128, 64])
@pytest.mark.parametrize("ratio", [1, 2])
@named(
    "sizes",
    {
        "decode": (
            tuple((1, end) for end in (3000, 2600, 1900, 3500, 1200, 2200, 3900, 1600)),
            tuple((1, end) for end in (30, 26, 41, 135, 25, 22, 39, 70)),
        ),
        "prefill": (((300, 1500), (200, 900), (250, 2000)), ((9, 60), (5, 36), (7, 135))),
    },
)
def test_recall(rig, sizes, ratio, block):
    full, small = (
        IndexerCase(requests=requests, layers=DENSE, block=block).at_ratio(ratio)
        for requests in sizes
    )
    check_pipeline(rig, full, smaller=small.but(k=8))
