"""Whole generations: the builder feeds the convolution, whose state carries from step to step."""

import random
from functools import partial

import pytest
import torch

from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.explore import explore
from infercts.kernels.sconv.builder import SconvBatchBuilder
from infercts.protocol import Condition
from suite.batching import assign_pages, locate_positions, starts_of
from suite.drawing import Draws, ServingCase
from suite.sconv.case import SconvCase
from suite.sconv.step import Problem, output_of, place_state

pytestmark = pytest.mark.sconv


class Generation(ServingCase, frozen=True, kw_only=True):
    steps: tuple[tuple[int, int], ...]  # the new tokens of two requests, step by step


def draw_generation(choose):
    sizes = [1, 0, 2, 3, 5, 9]
    later = [(choose(sizes), choose(sizes)) for _ in range(choose([1, 2, 4]))]
    return Generation(steps=((choose([1, 2, 6]), choose([1, 3, 9])), *later))


def check_generation(rig, generation):
    rig.scope("sconv_seq_metadata")
    scope = rig.scope("sconv")
    totals = [sum(tokens) for tokens in zip(*generation.steps, strict=True)]
    case = SconvCase(requests=tuple((total, total) for total in totals)).settled(scope)
    rig.require_in_scope(case.outside(scope))
    problem = Problem(case, rig.seed)

    def attempt(stage):
        engine, done, shares = Engine(stage, problem, rig.backend), [0, 0], []
        for step in generation.steps:
            spans = {
                request: range(done[request], done[request] + new)
                for request, new in enumerate(step)
                if new or Condition.EMPTY_REQUESTS in stage
            }
            done = [before + new for before, new in zip(done, step, strict=True)]
            if spans:
                shares.append(engine.check_step(spans))
        return max(shares)

    conditions = rig.run.backend.allowed("sconv_seq_metadata", generation.conditions)
    rig.trial(generation, attempt, conditions - {Condition.GRAPH})


class Engine:
    def __init__(self, stage, problem, backend):
        self._stage, self._problem, self._backend = stage, problem, backend
        case, size = problem.case, problem.case.page_size
        table, pages = assign_pages(stage, Draws(problem.seed), problem.spans, size)
        blank = stage.blank((pages, case.heads, size, problem.columns), problem.dtype)
        self._state, first_page = place_state(stage, case, blank)
        self._table = table + first_page
        places = map(partial(locate_positions, page_size=size), self._table, problem.spans)
        self._slots = [page * size + slot for page, slot in places]
        self._weight = stage.input("weight", problem.weight)
        self._builder = SconvBatchBuilder(backend.sconv_seq_metadata, 32, stage.device)

    def check_step(self, spans):
        """`spans` are the positions that each request in the step adds."""
        stage, problem = self._stage, self._problem

        def packed(per_request, fill=0):
            real = torch.cat([per_request[n][span.start : span.stop] for n, span in spans.items()])
            padding = 2 if Condition.PADDING in stage else 0
            return torch.cat([real, real.new_full((padding, *real.shape[1:]), fill)])

        starts = starts_of(map(len, spans.values()))
        positions = packed([torch.tensor(span) for span in problem.spans])
        indices = positions, self._table[list(spans)], packed(self._slots, fill=-1)
        on_device = (x.to(stage.device) for x in indices)
        batch = self._builder.build(starts.to(stage.device), starts, *on_device)
        x = stage.input("x", packed(problem.inputs))
        out = stage.output("out", x.shape, x.dtype)
        returned = self._backend.sconv(x, self._weight, self._state, out, batch, problem.stream)
        want, bound = map(packed, zip(*problem.answers, strict=True))
        got = output_of(stage, returned)
        return assert_within("out", got, want, bound, lambda _: f"in the step that adds {spans}")


@pytest.mark.parametrize("draw", range(4))
def test_seeded(rig, draw):
    check_generation(rig, draw_generation(random.Random(rig.seed).choice))


def test_result_does_not_depend_on_how_steps_cut_a_request(rig):
    explore(rig, Generation, draw_generation, partial(check_generation, rig))
