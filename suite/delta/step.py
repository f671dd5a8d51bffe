"""Lays a case out as engine steps over one pool of states.

Each step is judged from the state that the one before really left, so no bound accumulates.
"""

from dataclasses import replace

import torch

from infercts import Gates, Planning, SlotBatch
from infercts.harness.cases.checks import saying
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.common.batching import int32, padding_rows, request_ids, starts_of
from suite.common.drawing import Draws
from suite.common.outputs import output_of
from suite.common.paging import pool_layout
from suite.delta.expected import expected_of_convolution, expected_of_rule


class Pool:
    """The states, and the slots of each of the batch's requests."""

    def __init__(self, stage, problem, order=None):
        case, draws, first = problem.case, Draws(problem.seed + 1), problem.turns[0]
        self.ids = request_ids(stage, len(case.requests))
        padding = {len(self.ids) - 2, len(self.ids) - 1} if Condition.PADDING in stage else set()
        self.padding_token = min(padding, default=None)  # one padding request has a token
        padding |= {self.ids.index(n) for n in case.dropped if padding}
        owners = [row for row in range(len(self.ids)) if row not in padding]
        self.slots = torch.zeros(len(self.ids), case.slots, dtype=torch.int32)
        # An idle request has one slot. The first and the last of the pool are always in use.
        real = [(row, n) for row in owners if self.ids[row] is not None for n in range(case.slots)]
        idle = [(row, 0) for row in owners if self.ids[row] is None]
        size = case.pool
        between = list(range(2, size - 1))
        if Condition.SHUFFLED_PAGES in stage:
            draws.python.shuffle(between)
            real.sort(key=lambda place: (place[1], draws.python.random()))
            numbers = [size - 1, 1, *between]
        else:
            numbers = [1, *between[: max(len(real) - 2, 0)], size - 1, *between[::-1]]
        self.slots[tuple(zip(*real, *idle, strict=True))] = int32(numbers[: len(real) + len(idle)])

        stale = draws.normal(*problem.slot_shape).to(problem.state_dtype)
        states = stage.blank((size, *stale.shape), stale.dtype)
        if Condition.POISON not in stage:  # zeros would hide a stale state
            states[:] = stale
        states[0].view(-1)[::2] = stale.view(-1)[::2]  # NaN alone might be written back unchanged
        for row in owners:
            if (n := self.ids[row]) is None:
                states[self.slots[row, 0]] = stale
            elif first.has_state[n]:
                problem.put_first_state(states, self.slots[row].tolist(), n, first.accepted[n])
        gaps = {"padded": True, "dense_rows": True}
        layout = pool_layout(stage, stale, case.far == "state", case.first_slot, **gaps)
        layout = replace(layout, order=order)
        if Condition.STRIDED_CACHE in stage:
            layout = stage.odd_form(layout, states)
        self.state, self.first_slot = stage.place("state", states, layout, True), layout.first_row


class SlotStep(Step):
    def __init__(self, stage, problem, context, pool, number):
        self._stage, self._problem, self._context, self._pool = stage, problem, context, pool
        self._number, turn = number, problem.turns[number]
        rows = list(range(len(pool.ids)))
        if number % 2:  # an engine moves requests about between steps
            end = pool.padding_token or len(rows)
            rows[:end] = rows[:end][::-1]
        ids = [pool.ids[row] for row in rows]

        def each(values, idle):
            return [idle if n is None else values[n] for n in ids]

        lengths = each(turn.lengths, 0)
        if pool.padding_token:
            lengths[pool.padding_token] = 1
        self._indices = {"query_start_loc": starts_of(lengths), "slots": pool.slots[rows]}
        # The other step has the same requests: in reverse, shorter, and from other states.
        self.other_contents = {"query_start_loc": starts_of(-(-n // 3) for n in lengths[::-1])}
        if turn.kind == "prefill":
            self._indices["has_state"] = torch.tensor(each(turn.has_state, True))
            self.other_contents["has_state"] = ~self._indices["has_state"].flip(0)
        elif turn.kind == "verify":
            self._indices["accepted"] = int32(each(turn.accepted, 1))
            self.other_contents["accepted"] = int32([1] * len(ids))
        # A graph is captured for all the drafts that a request may have.
        is_padded = turn.kind == "verify" and Condition.PADDING in stage
        self._longest = problem.case.slots if is_padded else max(*lengths, 1)

        padding, self.inputs = padding_rows(stage, Draws(problem.seed + 2)), {}
        for name, parts in turn.inputs.items():
            blank = stage.blank((padding, *parts[0].shape[1:]), parts[0].dtype)
            self.inputs[name] = torch.cat([*(parts[n] for n in ids if n is not None), blank])

    def _place(self, like):
        """The output and the batch. Returns the batch for the host, whose pool has no offset."""
        stage, case, slots = self._stage, self._problem.case, self._indices["slots"]
        self.out = stage.output("out", like.shape, like.dtype, far=case.far == "out")
        indices = self._indices | {"slots": slots + (slots > 0) * self._pool.first_slot}
        indices["slots"] = indices["slots"].int()
        self.other_contents["slots"] = indices["slots"].flip(0)
        placed = {name: stage.input(name, x) for name, x in indices.items()}
        self.batch = SlotBatch(**placed, max_query_len=self._longest)
        return SlotBatch(**self._indices, max_query_len=self._longest)

    def check(self, returned):
        out = output_of(self._stage.read("out"), returned)
        kinds = [turn.kind for turn in self._problem.turns[: self._number + 1]]
        with saying(f"The steps so far: {', '.join(kinds)}."):
            return self._expected.check(out, self._stage.read("state"))


class RuleStep(SlotStep):
    def __init__(self, stage, problem, *rest):
        super().__init__(stage, problem, *rest)
        case, (q, k, v, a, b) = problem.case, self.inputs.values()
        if case.unstored and "accepted" in self._indices:
            is_source = torch.arange(case.slots) == self._indices["accepted"][:, None] - 1
            self._indices["slots"][(torch.arange(case.slots) % 2 == 1) & ~is_source] = 0
        far = case.far == "inputs"
        if case.packed:
            row = stage.input("qkv", torch.cat([x.flatten(1) for x in (q, k, v)], 1), far=far)
            parts = row.split([x.shape[1] * x.shape[2] for x in (q, k, v)], 1)
            placed = [it.unflatten(1, x.shape[1:]) for it, x in zip(parts, (q, k, v), strict=True)]
            self._placed = (
                *placed,
                *stage.input("ba", torch.cat([b, a], 1), far=far).chunk(2, 1)[::-1],
            )
        else:
            self._placed = [
                stage.input(name, x, far=far and name == "v") for name, x in self.inputs.items()
            ]
        per_head = {"a_log": problem.a_log, "dt_bias": problem.dt_bias}
        self._gates = Gates(*(stage.constant(*it) for it in per_head.items()), problem.scale)
        on_host = stage.read("state"), self._place(v), Gates(**per_head, scale=problem.scale)
        self._expected = expected_of_rule(q, k, v, a, b, *on_host, case.gain * problem.is_exact)

    def plan(self):
        planning = Planning(self._context.target, self._stage.workspace())
        return self._context.hook("plan_delta", self._placed[2], self.batch, planning)

    def launch(self, plan):
        arguments = *self._placed, self._pool.state, self.out, self.batch, self._gates
        return self._context.backend.delta_rule(*arguments, *[plan] * (plan is not None))


class ConvStep(SlotStep):
    def __init__(self, stage, problem, context, *rest):
        super().__init__(stage, problem, context, *rest)
        case, x = problem.case, self.inputs["x"]
        self._activation = "silu" if case.silu else None
        self._placed = (
            stage.input("x", x, far=case.far == "inputs"),
            stage.constant("weight", problem.weight),
            stage.constant("bias", problem.bias) if case.bias else None,
        )
        self._expected = expected_of_convolution(
            *(x, problem.weight, problem.bias, stage.read("state"), self._place(x)),
            self._activation,
            "16-bit-products" in context.scope.roundings,
        )

    def launch(self, _):
        arguments = *self._placed, self._pool.state, self.out, self.batch, self._activation
        return self._context.backend.causal_conv(*arguments)


def rule_steps(stage, problem, context):
    pool = Pool(stage, problem)
    return (RuleStep(stage, problem, context, pool, n) for n in range(len(problem.turns)))


def convolution_steps(stage, problem, context):
    pool = Pool(stage, problem, order=(2, 1) if problem.case.channels_last else None)
    return (ConvStep(stage, problem, context, pool, n) for n in range(len(problem.turns)))
