"""Lays a call out as one engine step, and judges each token's row of its results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.memory import Layout
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.common.batching import padding_rows
from suite.common.drawing import Draws
from suite.tokenwise.case import TokenCase


@dataclass(kw_only=True)
class Problem:
    """The tensors are those of the case's distinct tokens, by name. One that is None is unused."""

    case: TokenCase
    seed: int
    rows: dict  # with a row for each token
    constants: dict = field(default_factory=dict)
    answers: dict = field(default_factory=dict)  # (exact, bound). Those not in `rows` are outputs.
    call: Callable  # with the backend, and the placed tensors as attributes


class TokenStep(Step):
    """A padding row holds poison, and its results are not judged."""

    def __init__(self, stage, problem, context):
        self.stage, self.problem, self.context, self.case = stage, problem, context, problem.case
        self.draws, self.tensors = Draws(problem.seed + 1), {}
        self._far = self.case.far
        self.twins = torch.arange(self.case.tokens) % max(self.case.distinct, 1)
        self.sources = self.lay_out_rows()
        self.place_tensors()
        for name in {self.case.far, self.case.contiguous} - {None, *self.tensors}:
            raise ValueError(f"the operation has no tensor {name!r}")

    def lay_out_rows(self):
        """For each row of the step, its distinct token; or the number after those, for padding."""
        padding = torch.full((padding_rows(self.stage, self.draws),), self.case.distinct)
        return torch.cat([self.twins, padding])

    def padding_of(self, name, rows):
        if rows.is_floating_point():
            return self.stage.blank((1, *rows.shape[1:]), rows.dtype)
        return rows.new_zeros(1)

    def place_tensors(self):
        problem = self.problem
        for name, rows in problem.rows.items():
            if rows is not None:
                rows = torch.cat([rows, self.padding_of(name, rows)]).index_select(0, self.sources)
            self.place(name, rows, writable=name in problem.answers)
        for name, (want, _) in problem.answers.items():
            if name not in problem.rows:
                shape, dtype = (len(self.sources), *want.shape[1:]), getattr(torch, self.case.dtype)
                self.place(name, self.stage.blank(shape, dtype), writable=True)
        for name, values in problem.constants.items():
            self.stage.constants.add(name)
            self.place(name, values)

    def reaches_far(self, name):
        """The host's address space is free, so there every tensor does."""
        self._far = self._far or name
        is_chosen = name == self._far
        return Condition.HUGE_OFFSETS in self.stage and (
            is_chosen or self.stage.device.type == "cpu"
        )

    def place(self, name, values, writable=False, first_row=0):
        if values is None:
            self.tensors[name] = None
            return
        stage, case = self.stage, self.case
        has_gaps = Condition.STRIDED_IO in stage and name != case.contiguous
        # Each tensor gets other gaps, so that no stride can stand for another's.
        shape, others = values.shape, len(self.tensors)
        layout = Layout(
            padded=has_gaps,
            gap_scale=1 + others,
            dense_rows=case.fused and len(shape) > 2,
            far=has_gaps and len(shape) > 1 and not first_row and self.reaches_far(name),
            first_row=first_row,
        )
        self.tensors[name] = stage.place(name, values, stage.odd_form(layout, values), writable)

    def launch(self, _):
        self.problem.call(self.context.backend, SimpleNamespace(**self.tensors))

    def results(self, name):
        """The rows to judge, and the distinct token of each. Exact repeats need no judging."""
        got, distinct = self.stage.read(name)[: self.case.tokens], self.case.distinct
        bits = got.view(torch.int16 if got.element_size() == 2 else torch.int32)
        count = distinct if torch.equal(bits[distinct:], bits[: len(bits) - distinct]) else len(got)
        return got[:count], self.twins[:count]

    def check(self, _):
        used = []
        for name, (want, bound) in self.problem.answers.items():
            got, twins = self.results(name)
            used.append(assert_within(name, got, want[twins], bound[twins]) or 0.0)
        return max(used)
