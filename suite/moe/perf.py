"""Routing and experts at serving shapes, timed."""

import weakref
from dataclasses import dataclass

import torch

from infercts import Experts
from infercts.protocol.matmul import FORMATS, UNQUANTIZED
from suite.common.outputs import output_of
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite
from suite.moe.case import ExpertsCase
from suite.moe.problem import judge_experts, random_layer
from suite.moe.routing import RouteCase
from suite.moe.step import PlannedStep, packed

_CHECKED_WEIGHTS = 2**24  # about as many as the oracle has time for


@dataclass
class _Shared:
    """A layer is gigabytes, so the launches that are timed together take turns on one."""

    layer: Experts
    packed: object
    launches: int = 0


_LAYERS = weakref.WeakValueDictionary()


class TimedExperts(PlannedStep):
    """Routing is uniform. Each launch relabels one draw, so all read equally many experts."""

    def __init__(self, stage, case, context):
        draws, dtype, key = (
            DeviceDraws(stage),
            getattr(torch, case.dtype),
            (case, id(context.backend)),
        )
        self._shared = shared = _LAYERS.get(key)
        if shared is None:
            fp8 = getattr(torch, f"float8_{context.target.fp8}", None)
            layer = random_layer(draws, case, fp8, case.experts)
            self._shared = _LAYERS[key] = shared = _Shared(layer, packed(context, layer))
        shared.launches += 1
        order = torch.Generator().manual_seed(shared.launches)
        ids = torch.randperm(case.experts, generator=order)[_choices(case)]
        weights = draws.normal(case.tokens, case.chosen).div_(2).softmax(1)
        # A few tokens, the last among them, weigh one expert alone. The oracle checks those.
        count = min(case.tokens, max(1, _CHECKED_WEIGHTS // (3 * case.hidden * case.width)))
        self._checked = torch.linspace(case.tokens - 1, 0, count).round().long().to(stage.device)
        weights[self._checked, :-1] = 0
        super().__init__(
            stage,
            context,
            draws.normal(case.tokens, case.hidden, dtype=dtype),
            shared.packed,
            ids.int().to(stage.device),
            weights,
            stage.unguarded((case.tokens, case.hidden), dtype),
        )

    def check(self, returned):
        x, _, ids, weights, out = self._arguments
        out = output_of(out, returned)
        assert_finite("out", out)
        x, ids, weights, out = (whole[self._checked].cpu() for whole in (x, ids, weights, out))
        roundings = self._context.scope.roundings
        return judge_experts(
            x, self._shared.layer, ids.where(weights > 0, -1), weights, out, roundings
        )


def _choices(case):
    ranks = torch.rand(case.tokens, case.experts, generator=torch.Generator().manual_seed(0))
    return ranks.topk(case.chosen).indices


def dense_case(**fields):
    """For `TimedExperts`. Scales are powers of two, which every backend takes."""
    return ExpertsCase(pattern="normal", shift=0, any_scales=False, **fields)


def experts_workload(tokens, on_sm90=None, **fields):
    """`on_sm90` is the fraction of the floor's speed that the builtin must reach there."""
    case, bytes_each, unit = dense_case(tokens=tokens, **fields), 2, "bf16"
    if case.format != UNQUANTIZED:
        form = FORMATS[case.format]
        bytes_each, unit = (0.5 + 1 / form.columns, "fp4") if form.per_byte == 2 else (1, "fp8")
    weights = 3 * case.hidden * case.width
    moved = len(_choices(case).unique()) * weights * bytes_each + 4 * tokens * case.hidden
    work = Work(int(moved), 2 * tokens * case.chosen * weights, unit)
    name = {"bf16": "bf16", "fp8": "fp8"}.get(unit, case.format)
    return Workload(
        case, work, TimedExperts, {"sm90": on_sm90} if on_sm90 else {}, group=f"experts-{name}"
    )


def route_workload(**fields):
    case = RouteCase(dtype="float32", **fields)
    return Workload(case, Work(case.tokens * (4 * case.experts + 8 * case.chosen)))
