"""Lays a layer of experts out, and runs one step or several on it."""

from dataclasses import replace
from functools import partial

import torch
from msgspec import structs

from infercts import Planning
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.memory import Layout
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.common.outputs import output_of
from suite.moe.problem import assert_rows_within


def packed(context, layer):
    own = context.hook("pack_experts", layer)
    return layer if own is None else own


class PlannedStep(Step):
    """Calls the backend on `arguments`, with a plan only if it has a planner."""

    def __init__(self, stage, context, *arguments):
        self._stage, self._context, self._arguments = stage, context, arguments

    def plan(self):
        planning = Planning(self._context.target, self._stage.workspace())
        return self._context.hook("plan_experts", *self._arguments[:3], planning)

    def launch(self, plan):
        backend = self._context.backend
        return backend.experts(*self._arguments, *[plan] * hasattr(backend, "plan_experts"))


def place_layer(stage, problem):
    """An expert that no token chooses holds poison."""
    case, layer, choices = problem.case, problem.layer, problem.choices

    def place(name, of_live, far=False):
        if of_live is None:
            return None
        values = of_live
        is_spoiled = case.spoiled == "expert"
        if len(of_live) < case.experts or is_spoiled:
            values = stage.blank((case.experts, *of_live.shape[1:]), of_live.dtype)
            for place, number in list(enumerate(choices.live.tolist()))[is_spoiled:]:
                values[number] = of_live[place]
        stage.constants.add(name)
        if case.first_expert:
            return stage.place(name, values, Layout(first_row=case.first_expert))
        return stage.input(name, values, far=far)

    def matrices(name):
        own, far = getattr(layer, name), case.far == name
        if isinstance(own, torch.Tensor):
            return place(name, own, far)
        far_scales = case.far == "scales" and name == "down"
        return replace(
            own,
            values=place(name, own.values, far),
            scales=place(f"{name}_scales", own.scales, far_scales),
            global_scale=place(f"{name}_global_scale", own.global_scale),
        )

    small = {"expert_map": choices.expert_map, "input_scales": layer.input_scales}
    return replace(
        layer,
        **{name: matrices(name) for name in ("gate_up", "down")},
        **{name: place(name, getattr(layer, name)) for name in ("gate_up_bias", "down_bias")},
        **{name: stage.constant(name, x) for name, x in small.items() if x is not None},
    )


def experts_steps(stage, problem, context):
    layer = packed(context, place_layer(stage, problem))
    if problem.case.unpacked:
        context = replace(context, target=structs.replace(context.target, fp4_dot="unpacked"))
    for tokens in problem.case.tokens, *problem.case.prefixes:
        yield ExpertsStep(stage, problem, context, layer, tokens)


class ExpertsStep(PlannedStep):
    def __init__(self, stage, problem, context, layer, tokens):
        case, self._problem, self._tokens = problem.case, problem, tokens
        rows = problem.padding_rows * (Condition.PADDING in stage)

        def padded(real, fill=0):
            """A padding row has no expert, and its x is poison."""
            shape = rows, *real.shape[1:]
            padding = stage.blank(shape, real.dtype) if fill is None else real.new_full(shape, fill)
            return torch.cat([real[:tokens], padding])

        x, ids = padded(problem.x, None), padded(problem.choices.ids, -1)
        self._is_spoiled = torch.zeros(len(x), 1, dtype=torch.bool)
        if case.spoiled == "tokens":
            self._is_spoiled[1:tokens:3] = True
            x = torch.where(self._is_spoiled, stage.blank(x.shape, x.dtype), x)
        elif case.spoiled:
            self._is_spoiled = padded(problem.choices.among_live == 0).any(1, keepdim=True)
        self._ids, self._want, self._bound = ids, padded(problem.want), padded(problem.bound)
        super().__init__(
            stage,
            context,
            stage.input("x", x, far=case.far == "x"),
            layer,
            stage.input("ids", ids),
            stage.input("weights", padded(problem.weights)),
            stage.output("out", x.shape, x.dtype, far=case.far == "out"),
        )
        # In the other step all tokens choose alike, so the experts' counts differ.
        self.other_contents = {"ids": ids[:1].expand_as(ids)}
        if problem.choices.expert_map is not None:
            self.other_contents["expert_map"] = problem.choices.expert_map

    def check(self, returned):
        got = output_of(self._stage.read("out"), returned)
        got = torch.where(self._is_spoiled, self._want, got) if self._problem.case.spoiled else got
        is_dense = self._problem.case.pattern == "normal"
        judge = assert_rows_within if is_dense else partial(assert_within, locate=self._locate)
        return judge("out", got, self._want, self._bound)

    def _locate(self, index):
        return f"token {index[0]} of {len(self._ids)}, with the ids {self._ids[index[0]].tolist()}"
