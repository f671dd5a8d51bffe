"""Lays a matmul case out as calls, one for each of its shapes."""

from contextlib import nullcontext

import torch

from infercts.harness.cases.checks import saying
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.common.drawing import Draws
from suite.common.outputs import output_of
from suite.matmul.staging import dirtying, packed, place_matrix

_LEAST_ROWS_WITH_PADDING = 4


def padding_row(stage, rows):
    """One that holds NaN, and whose results are free. It lies inside, so the edges stay checked."""
    is_padded = Condition.PADDING in stage and Condition.POISON in stage
    return rows * 2 // 3 if is_padded and rows >= _LEAST_ROWS_WITH_PADDING else None


def _placed(stage, name, rows, count, case, draws, context, **options):
    """The operand as the backend gets it, and which distinct row each of its rows is."""
    order = rows.order(draws, count * (case.batch or 1))
    if case.batch:
        order = order[0].view(case.batch, count), None
    rule = "amax" if case.any_scales else "power-of-two"
    matrix = place_matrix(stage, name, rows, order, rule, far=case.far == name, **options)
    hook = "pack_weight" if name == "w" else "pack_activation"
    return packed(stage, name, matrix, context, hook, options["guarded"]), order[0]


class Layer:
    """Weights and bias on the stage. Calls with the same N and K share them."""

    def __init__(self, stage, problem, context, n, k, guarded=True):
        case, self.shape, self.table = problem.case, (n, k), problem.table(k)
        before, draws = dict(stage.buffers), Draws(problem.seed + n)
        self.w, self.columns = _placed(
            stage, "w", self.table.w, n, case, draws, context, guarded=guarded
        )
        self.bias = stage.input("bias", self.table.bias[self.columns]) if case.bias else None
        stage.constants |= {name for name, x in stage.buffers.items() if before.get(name) is not x}


class MatmulStep(Step):
    def __init__(self, stage, problem, context, layer, m, guarded=True):
        self._stage, self._backend, self._layer = stage, context.backend, layer
        case, table, draws = problem.case, layer.table, Draws(problem.seed - m)
        self._padding, self._is_one_of_many = padding_row(stage, m), case.then or case.then_on_gpu
        self.a, self._rows = _placed(
            stage, "a", table.a, m, case, draws, context, unwritten=self._padding, guarded=guarded
        )
        shape, far = (*self._rows.shape, layer.shape[0]), case.far == "out" and not case.fp32_out
        if guarded:
            self.out = stage.output("out", shape, table.out_dtype, far=far)
        else:
            self.out = stage.unguarded(shape, table.out_dtype)

    def launch(self, _):
        with dirtying(self._stage, only_on_cpu=True):
            return self._backend.scaled_matmul(self.a, self._layer.w, self._layer.bias, self.out)

    def result(self, returned, own):
        """A backend that must allocate its output returns it."""
        return output_of(self.out, returned) if isinstance(returned, torch.Tensor) else own()

    def check(self, returned):
        got = self.result(returned, lambda: self._stage.read("out")).cpu()
        layer, rows = self._layer, self._rows
        if (
            self._padding is not None
        ):  # the row before it stands in, so that the others keep their numbers
            stand_in = torch.arange(rows.shape[-1])
            stand_in[self._padding] -= 1
            got, rows = got[..., stand_in, :], rows[..., stand_in]
        sizes = "That was the call with M = {}, N = {} and K = {}.".format(
            rows.shape[-1], *layer.shape
        )
        with saying(sizes) if self._is_one_of_many else nullcontext():
            if got.dim() == 2:
                return layer.table.judge(got, rows, layer.columns)
            parts = enumerate(zip(got, rows, layer.columns, strict=True))
            used = [layer.table.judge(*part, f"out[{number}]") for number, part in parts]
        return None if layer.table.is_exact else max(used)


def matmul_steps(stage, problem, context):
    case, layer = problem.case, None
    bulk = [(m, case.n, case.k) for m in case.then_on_gpu if stage.device.type != "cpu"]
    for m, n, k in (*case.shapes, *bulk):
        if layer is None or layer.shape != (n, k):
            layer = Layer(stage, problem, context, n, k)
        yield MatmulStep(stage, problem, context, layer, m)
