"""The indexer's choice goes into sparse attention on the device, as in DeepSeek's layers."""

import pytest
import torch

from infercts import Keys, Planning, Scoring
from infercts.harness.cases.steps import Step
from reference import latent
from suite.common.drawing import Draws
from suite.common.operation import Scenario, check, context_of, one_step
from suite.indexer.case import DENSE, IndexerCase
from suite.indexer.operations import LAYER
from suite.latent.case import SparseCase
from suite.latent.checks import assert_answer
from suite.latent.keys import Store
from suite.latent.patterns import SIZE, draw_keys

pytestmark = pytest.mark.latent


class Chain(Step):
    """Attention is judged on the entries that the indexer really chose."""

    def __init__(self, stage, problem, context):
        (indexing, indexer_context, self._case), self._context = problem, context
        self._stage, case, draws = stage, self._case, Draws(indexing.seed)
        (self._indexer,) = LAYER.steps(stage, indexing, indexer_context)
        self.other_contents = self._indexer.other_contents
        self._chosen = stage.buffers["dense 0"].tensor[: len(case.lengths)]

        # Each request's entries fill pages of its own, in a shuffled order.
        size, ends = case.page_size, [end for _, end in indexing.case.requests]
        width = -(-max(ends) // size)
        table = draws.permutation(len(ends) * width).view(len(ends), width)
        self._homes = (table[..., None] * size + torch.arange(size)).flatten(1)
        self._store = Store(case, draws, self._context, case.format)
        records, keys = self._store.stored(draw_keys(case, draws, sum(ends)))
        self._keys = keys.split(ends)
        slots = torch.cat([homes[:end] for homes, end in zip(self._homes, ends, strict=True)])
        cache, first_page = self._store.place(stage, "cache", table.numel(), size, slots, records)
        self._homes = stage.input("slots of the entries", (self._homes + first_page * size).int())

        self._q = (draws.normal(len(ends), case.heads, case.head_size) / SIZE).bfloat16()
        self._arguments = (
            stage.input("q", self._q),
            [
                Keys(
                    cache,
                    case.format,
                    stage.output("slots", self._chosen.shape, torch.int32),
                    stage.output("lengths", (len(ends),), torch.int32),
                )
            ],
        )
        stage.unordered.add("slots")
        self._out = stage.output("out", (len(ends), case.heads, latent.VALUE_SIZE), torch.bfloat16)
        self._scoring = Scoring(case.scale)

    def plan(self):
        def workspace(shape, dtype):  # of other shapes than the indexer's, to get other memory
            return allocate((1, 1, 1, *shape), dtype)[0, 0, 0]

        allocate, planning = self._stage.workspace(), Planning(self._context.target, workspace)
        own = self._context.hook("plan_sparse", *self._arguments, self._scoring, planning)
        return self._indexer.plan(), own

    def launch(self, plans):
        self._indexer.launch(plans[0])
        (source,), is_chosen = self._arguments[1], self._chosen >= 0
        source.slots.copy_(
            self._homes.gather(1, self._chosen.clamp(min=0).long()).where(is_chosen, -1)
        )
        source.lengths.copy_(is_chosen.sum(1))
        self._context.backend.sparse_attention(
            *self._arguments, self._out, None, self._scoring, plans[1]
        )

    def check(self, returned):
        self._indexer.check(returned)
        chosen = self._stage.read("dense 0").long()
        seen = [keys[row[row >= 0]] for keys, row in zip(self._keys, chosen, strict=False)]
        answer = latent.sparse(
            self._q.double(), seen, self._case.scale, allowed=self._store.allowed
        )
        return assert_answer(answer, self._stage.read("out"))


def test_attention_over_the_indexers_choice(rig):
    ends, k, context = (700, 130, 513), 512, context_of(rig, LAYER.name)
    indexing = IndexerCase(requests=tuple((1, end) for end in ends), layers=DENSE, k=k)
    indexing = indexing.settled(context)
    scenario = Scenario(
        name="sparse_attention",
        problem=lambda case, seed, _: (LAYER.problem(indexing, seed, context), context, case),
        steps=one_step(Chain),
        also_calls={LAYER.name: lambda _: indexing.needs},
    )
    check(rig, scenario, SparseCase(lengths=tuple(min(end, k) for end in ends), scale=0.05))
