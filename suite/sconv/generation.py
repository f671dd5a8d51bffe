"""Whole generations: the builder feeds the convolution, whose state carries from step to step."""

from functools import partial

import torch

from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.steps import PlainStep
from infercts.kernels.sconv.builder import SconvBatchBuilder
from infercts.protocol import Condition, Needs
from suite.common.batching import (
    starts_of,
)
from suite.common.case import ServingCase
from suite.common.drawing import Draws
from suite.common.operation import Scenario
from suite.common.outputs import output_of
from suite.common.paging import assign_pages, locate_positions
from suite.sconv.case import SconvCase
from suite.sconv.problem import Problem
from suite.sconv.step import place_state


class Generation(ServingCase, frozen=True, kw_only=True):
    steps: tuple[tuple[int, int], ...]  # the new tokens of two requests, step by step
    whole: SconvCase | None = None  # the same tokens in one step; None until it is settled

    def settled(self, context):
        totals = [sum(tokens) for tokens in zip(*self.steps, strict=True)]
        whole = SconvCase(requests=tuple((total, total) for total in totals))
        return self.but(whole=whole.settled(context))

    @property
    def needs(self):
        return self.whole.needs

    @property
    def conditions(self):
        """The builder reads each step's lengths on the host."""
        return super().conditions - {Condition.GRAPH}


def draw_generation(choose):
    sizes = [1, 0, 2, 3, 5, 9]
    later = [(choose(sizes), choose(sizes)) for _ in range(choose([1, 2, 4]))]
    return Generation(steps=((choose([1, 2, 6]), choose([1, 3, 9])), *later))


def _steps(stage, steps_and_problem, context):
    steps, problem = steps_and_problem
    engine, done = Engine(stage, problem, context.backend), [0, 0]
    for step in steps:
        spans = {
            request: range(done[request], done[request] + new)
            for request, new in enumerate(step)
            if new or Condition.EMPTY_REQUESTS in stage
        }
        done = [before + new for before, new in zip(done, step, strict=True)]
        if spans:
            yield engine.step(spans)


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
        self._weight = stage.constant("weight", problem.weight)
        self._builder = SconvBatchBuilder(backend.sconv_seq_metadata, 32, stage.device)

    def step(self, spans):
        """`spans` are the positions that each request in the step adds."""
        stage, problem = self._stage, self._problem

        def packed(per_request, fill=0):
            real = torch.cat([per_request[n][span.start : span.stop] for n, span in spans.items()])
            padding = 2 if Condition.PADDING in stage else 0
            return torch.cat([real, real.new_full((padding, *real.shape[1:]), fill)])

        starts = starts_of(map(len, spans.values()))
        positions = packed([torch.tensor(span) for span in problem.spans])
        indices = positions, self._table[list(spans)], packed(self._slots, fill=-1)
        x = stage.input("x", packed(problem.inputs))
        out = stage.output("out", x.shape, x.dtype)
        names = "query_start_loc", "positions", "block_table", "slot_mapping"
        pairs = zip(names, (starts, *indices), strict=True)
        on_device, *others = (stage.input(*pair, contiguous=True) for pair in pairs)

        def call():
            batch = self._builder.build(on_device, starts, *others)
            return self._backend.sconv(x, self._weight, self._state, out, batch, problem.stream)

        def check(returned):
            want, bound = map(packed, zip(*problem.answers, strict=True))
            got = output_of(stage.read("out"), returned)
            return assert_within(
                "out", got, want, bound, lambda _: f"in the step that adds {spans}"
            )

        return PlainStep(call, check)


GENERATION = Scenario(
    name="sconv",
    problem=lambda case, *rest: (case.steps, Problem(case.whole, *rest)),
    steps=_steps,
    also_calls={"sconv_seq_metadata": lambda _: Needs(sizes={"requests": 2})},
)
