"""The two operations, timed. Their tensors are gathered on the device, and samples are checked."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from infercts.harness.cases.steps import Step
from infercts.protocol.matmul import FORMATS
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.matmul.case import MatmulCase
from suite.matmul.matrices import gathered
from suite.matmul.problem import Problem
from suite.matmul.quantize import QuantizeProblem, judge, room_for
from suite.matmul.quantize_case import QuantizeCase
from suite.matmul.step import Layer, MatmulStep

_FEW_ROWS = 128
_LAST = SimpleNamespace(key=None, problem=None)  # a timing has many launches of one case


class TimedMatmul(MatmulStep):
    def __init__(self, stage, case, context):
        if _LAST.key != (key := (case, context.scope, context.target)):
            _LAST.key, _LAST.problem = key, Problem(case, 0, context)
        layer = Layer(stage, _LAST.problem, context, case.n, case.k, guarded=False)
        super().__init__(stage, _LAST.problem, context, layer, case.m, guarded=False)

    def check(self, returned):
        got = self.result(returned, lambda: self.out)
        assert_finite("out", got)
        some = sample(len(got))
        return self._layer.table.judge(got[some].cpu(), self._rows[some], self._layer.columns)


class TimedQuantizer(Step):
    """For formats whose rows have scales of their own."""

    def __init__(self, stage, case, context):
        self._backend, self._problem = context.backend, QuantizeProblem(case, 0, context)
        self._x = DeviceDraws(stage).normal(case.m, case.k, dtype=getattr(torch, case.dtype))
        self._out = room_for(
            self._problem,
            case.m,
            case.k,
            lambda _, shape, dtype: stage.unguarded(shape, dtype),
            lambda _, values: values.to(stage.device),
        )

    def launch(self, _):
        self._backend.quantize(self._x, self._out)

    def check(self, _):
        out, rows = self._out, torch.tensor(sample(len(self._x)), device=self._x.device)
        values, scales = (gathered(part, rows).cpu() for part in (out.values, out.scales))
        whole = None if out.global_scale is None else out.global_scale.cpu()
        some = replace(out, values=values, scales=scales, global_scale=whole)
        judge(self._problem.quantizer, self._x[rows].cpu(), some, rows)


def _bytes(format, rows, depth):
    if format not in FORMATS:
        return 2 * rows * depth
    form = FORMATS[format]
    down, across = form.scale_shape(rows, depth)
    return rows * depth // form.per_byte + down * across * (4 if form.scale == "fp32" else 1)


def matmul_workload(m, n, k, weights="fp8-block", activations="fp8-group", **must_reach):
    case = MatmulCase(m=m, n=n, k=k, weights=weights, activations=activations, pattern="noise")
    moved = _bytes(activations, m, k) + _bytes(weights, n, k) + 2 * m * n
    unit = "bf16" if not activations else "fp4" if "fp4" in activations else "fp8"
    return Workload(
        case.but(weight_only=not activations),
        Work(moved, 2 * m * n * k, unit),
        TimedMatmul,
        must_reach,
        group="matmul-few-rows" if m <= _FEW_ROWS else "matmul-many-rows",
    )


def quantize_workload(m, k, format, rule=None, **must_reach):
    case = QuantizeCase(m=m, k=k, format=format, rule=rule, pattern="noise")
    return Workload(case, Work(2 * m * k + _bytes(format, m, k)), TimedQuantizer, must_reach)
