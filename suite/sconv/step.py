"""Lays a convolution out as one engine step."""

import torch

from infercts import SconvBatch
from infercts.harness.cases.checks import assert_identical, assert_within
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from reference.sconv import sequence_metadata
from suite.common.batching import (
    locate_row,
    padding_rows,
    placing,
    request_ids,
    starts_of,
)
from suite.common.drawing import Draws
from suite.common.outputs import output_of
from suite.common.paging import assign_pages, locate_positions, pool_layout


def place_state(stage, case, state):
    """The state on the device, and its first page."""
    layout = pool_layout(stage, state[0], case.far == "state", case.first_page, padded=True)
    if Condition.STRIDED_CACHE in stage:
        layout = stage.odd_form(layout, state)
    return stage.place("state", state, layout, writable=True), layout.first_row


class SconvStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._problem, self._backend = stage, problem, context.backend
        case, draws = problem.case, Draws(problem.seed + 1)
        ids = request_ids(stage, len(case.requests))
        spans = [range(0) if request is None else problem.spans[request] for request in ids]
        table, pages = assign_pages(stage, draws, spans, case.page_size)

        before = stage.blank((pages, case.heads, case.page_size, problem.columns), problem.dtype)
        if Condition.POISON not in stage:  # zeros would hide a stale history, and a stray store
            before = draws.normal(*before.shape).to(problem.dtype)
        self._state_after = before.clone()
        dropped = case.dropped if Condition.PADDING in stage else ()
        slots, positions = [], []
        for row, request, span in zip(table, ids, spans, strict=True):
            if request is None:
                continue
            page, slot = locate_positions(row, span, case.page_size)
            rows = problem.inputs[request].unflatten(1, (case.heads, -1))
            old = len(span) - case.requests[request][0]
            problem.own_columns(before)[page[:old], slot[:old]] = rows[:old]
            kept = old if request in dropped else len(rows)
            problem.own_columns(self._state_after)[page[:kept], slot[:kept]] = rows[:kept]
            slots.append((page * case.page_size + slot)[old:])
            positions.append(torch.arange(span.start + old, span.stop))
        self.state, first_page = place_state(stage, case, before)

        # A padding row's x comes back through the residual. Without one it may be anything.
        shape = padding_rows(stage, draws), case.heads * case.width
        finite = draws.normal(*shape).to(problem.dtype)
        padding = finite if case.residual else stage.blank(shape, problem.dtype)
        x = torch.cat([*problem.new_rows(problem.inputs), padding])
        answers = [
            problem.padding_answer(problem.inputs[n]) if n in dropped else answer
            for n, answer in enumerate(problem.answers)
        ]
        by_part = zip(zip(*answers, strict=True), problem.padding_answer(padding), strict=True)
        self._want, self._bound = (torch.cat([*problem.new_rows(a), pad]) for a, pad in by_part)
        self.x = stage.input("x", x, **placing(case, "x"))
        self.out = stage.output("out", x.shape, problem.dtype, **placing(case, "out"))
        self.weight = stage.constant("weight", problem.weight)

        starts = starts_of([0 if request is None else case.requests[request][0] for request in ids])
        seq_idx, query_start = sequence_metadata(starts, len(x))
        idle = torch.arange(len(padding))
        slots = [
            torch.full_like(slot, -1) if n in dropped else slot + first_page * case.page_size
            for n, slot in enumerate(slots)
        ]
        indices = {
            "positions": torch.cat([*positions, 3 * idle]),  # the padding's are stale
            "block_table": table + first_page,
            "slot_mapping": torch.cat([*slots, -1 - idle // 2]),
            "seq_idx": seq_idx,
            "query_start": query_start,
        }
        self.batch = SconvBatch(**{name: stage.input(name, x) for name, x in indices.items()})
        all_padding = {"slot_mapping": torch.full((len(x),), -1)}  # as engines capture
        self.other_contents = all_padding if Condition.PADDING in stage else indices

    def launch(self, _):
        arguments = self.x, self.weight, self.state, self.out, self.batch, self._problem.stream
        return self._backend.sconv(*arguments)

    def check(self, returned):
        got = output_of(self._stage.read("out"), returned)
        bound_used = assert_within("out", got, self._want, self._bound, self._locate_row)
        assert_identical("state", self._stage.read("state"), self._state_after, self._locate_slot)
        return bound_used

    def _locate_row(self, index):
        return f"{locate_row(self._problem.case.requests, index[0])}, channel {index[1]}"

    def _locate_slot(self, index):
        stream = self._problem.stream
        own = stream.offset <= index[3] < stream.offset + stream.width
        return f"page, head, slot, column; {'this' if own else 'another'} stream's column"
