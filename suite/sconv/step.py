"""Lays a convolution out as one engine step, and puts the backend on trial with it."""

from functools import cache

import torch

from infercts import SconvBatch, SconvStream
from infercts.harness.cases.checks import Mismatch, assert_identical, assert_within
from infercts.harness.cases.memory import Layout, first_far_page
from infercts.protocol import Condition
from reference.sconv import convolution, sequence_metadata
from suite.batching import (
    assign_pages,
    locate_positions,
    padding_rows,
    placing,
    seat_requests,
    starts_of,
)
from suite.drawing import Draws


def check_sconv(rig, case):
    scope = rig.scope("sconv")
    case = case.settled(scope)
    rig.require_in_scope(case.outside(scope))
    problem = cache(lambda: Problem(case, rig.seed + case.seed))

    def attempt(stage):
        step = Step(stage, problem(), rig.backend)
        return stage.run(step.launch, step.check, earlier=step.earlier)

    rig.trial(case, attempt, case.conditions, large=case.is_large)


class Problem:
    """A case's numbers and its right answer, which no serving condition changes."""

    def __init__(self, case, seed):
        self.case, self.seed, self.dtype = case, seed, getattr(torch, case.dtype)
        draws, channels = Draws(seed), case.heads * case.width
        self.weight = (draws.normal(channels, case.taps) * case.gain).to(self.dtype)
        # Each request from its oldest tap on: the zeros that the oracle puts before it reach no
        # new token, unless that is really position 0.
        self.spans = [range(max(0, end - new - case.taps + 1), end) for new, end in case.requests]
        reach = (11 if case.dtype == "float16" else 60) * case.extreme
        sizes = torch.linspace(-reach, reach, channels, dtype=torch.float64).round().exp2()
        self.inputs = [(draws.normal(len(s), channels) * sizes).to(self.dtype) for s in self.spans]
        self.stream = SconvStream(
            offset=case.others[0],
            width=case.width,
            activation="silu" if case.silu else None,
            residual=case.residual,
        )
        self.columns = sum(case.others) + case.width
        self.answers = [
            convolution(x.double(), self.weight.double(), self.dtype, case.silu, case.residual)
            for x in self.inputs
        ]

    def padding_answer(self, x):
        zeros = torch.zeros(x.shape, dtype=torch.float64)
        return x.double() if self.case.residual else zeros, zeros

    def new_rows(self, per_request):
        pairs = zip(per_request, self.case.requests, strict=True)
        return [rows[len(rows) - new :] for rows, (new, _) in pairs]

    def own_columns(self, state):
        """As [pages, page size, H, width]."""
        return state.transpose(1, 2).narrow(3, self.stream.offset, self.stream.width)


def place_state(stage, case, state):
    """The state on the device, and its first page."""
    far = case.far == "state" and Condition.HUGE_OFFSETS in stage and not case.first_page
    if Condition.STRIDED_CACHE in stage:
        layout = stage.odd_form(Layout(padded=True, far=far, first_row=case.first_page), state)
    else:
        layout = Layout(first_row=first_far_page(state[0]) if far else case.first_page)
    return stage.place("state", state, layout, writable=True), layout.first_row


def output_of(stage, returned):
    """An operation that must allocate its output returns it."""
    out = stage.read("out")
    if not isinstance(returned, torch.Tensor):
        return out
    if returned.dtype != out.dtype:
        raise Mismatch(f"sconv returned {returned.dtype}, not {out.dtype}")
    return returned.cpu()


class Step:
    def __init__(self, stage, problem, backend):
        self._stage, self._problem, self._backend = stage, problem, backend
        case, draws = problem.case, Draws(problem.seed + 1)
        seats = seat_requests(stage, len(case.requests))
        spans = [range(0) if seat is None else problem.spans[seat] for seat in seats]
        table, pages = assign_pages(stage, draws, spans, case.page_size)

        before = stage.blank((pages, case.heads, case.page_size, problem.columns), problem.dtype)
        if Condition.POISON not in stage:  # zeros would hide a stale history, and a stray store
            before = draws.normal(*before.shape).to(problem.dtype)
        self._state_after = before.clone()
        dropped = case.dropped if Condition.PADDING in stage else ()
        slots, positions = [], []
        for row, seat, span in zip(table, seats, spans, strict=True):
            if seat is None:
                continue
            page, slot = locate_positions(row, span, case.page_size)
            rows = problem.inputs[seat].unflatten(1, (case.heads, -1))
            old = len(span) - case.requests[seat][0]
            problem.own_columns(before)[page[:old], slot[:old]] = rows[:old]
            kept = old if seat in dropped else len(rows)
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
        self.weight = stage.input("weight", problem.weight)

        starts = starts_of([0 if seat is None else case.requests[seat][0] for seat in seats])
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
        self.earlier = all_padding if Condition.PADDING in stage else indices

    def launch(self, _):
        arguments = self.x, self.weight, self.state, self.out, self.batch, self._problem.stream
        return self._backend.sconv(*arguments)

    def check(self, returned):
        got = output_of(self._stage, returned)
        share = assert_within("out", got, self._want, self._bound, self._locate_row)
        assert_identical("state", self._stage.read("state"), self._state_after, self._locate_slot)
        return share

    def _locate_row(self, index):
        row, channel = index
        for request, (new, end) in enumerate(self._problem.case.requests):
            if row < new:
                return f"request {request}, position {end - new + row}, channel {channel}"
            row -= new
        return f"a padding row, channel {channel}"

    def _locate_slot(self, index):
        stream = self._problem.stream
        own = stream.offset <= index[3] < stream.offset + stream.width
        return f"page, head, slot, column; {'this' if own else 'another'} stream's column"
