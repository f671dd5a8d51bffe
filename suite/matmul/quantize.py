"""Lays a quantiser's case out as calls, and judges their scales and values."""

from contextlib import nullcontext
from functools import cache

import torch

from infercts import Quantized
from infercts.harness.cases.checks import assert_within, saying
from infercts.harness.cases.steps import Step
from reference import quantized
from suite.common.drawing import Draws
from suite.matmul.matrices import distinct_rows, gathered, shuffled
from suite.matmul.quantize_case import draw_input
from suite.matmul.staging import dirtying, place_rows
from suite.matmul.step import padding_row

_STORED_AS = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz, "e2m1": torch.uint8}


def quantizer_of(format, rule, context):
    """With the rules that the backend declares."""
    roundings, fnuz = context.scope.roundings, context.target.fp8 == "e4m3fnuz"
    declared = [x for x in ("nearest", "down") if f"mxfp4-scale-{x}" in roundings]
    is_lowered = fnuz and format.startswith("fp8") and "fnuz-limit-224" in roundings
    return quantized.Quantizer(
        format, fnuz, rule == "power-of-two", [*declared, "up"][0], 224.0 if is_lowered else None
    )


def _assert_between(name, got, low, high, locate):
    want = got.clamp(low, high).where(~got.isnan(), low)
    assert_within(name, got, want, torch.zeros_like(want), locate)


def judge(quantizer, x, out, rows=None):
    """For host tensors of any origin. `rows` has the numbers of these rows in the whole call."""
    x, scales, is_given = x.double(), quantized.scale_numbers(out.scales), out.scale_rule == "given"

    def row_of(index):
        return f"row {index[0] if rows is None else int(rows[index[0]])}"

    if not is_given:
        amax = quantized.block_maxima(x, out.format)
        _assert_between(
            "scales",
            scales,
            *quantizer.scale_range(amax, out.global_scale),
            lambda at: f"{row_of(at)}, where the largest magnitude is {float(amax[at]):.8g}",
        )
    _assert_between(
        "values",
        quantized.numbers(out.values),
        *quantizer.value_range(x, scales, out.global_scale, is_given),
        lambda at: f"{row_of(at)}, where x is {float(x[at]):.8g}",
    )


class QuantizeProblem:
    def __init__(self, case, seed, context):
        self.case, self._seed = case, seed
        self.quantizer = quantizer_of(case.format, case.rule, context)
        # NVFP4's global scale, or the given one. Ties need a power of two.
        draws = Draws(seed)
        exponent = draws.uniform(-9, -5, 1)
        is_even = case.pattern == "ties" or (
            case.pattern == "mixed" and draws.python.random() < 0.5
        )
        self.whole = (exponent.round() if is_even else exponent).exp2().float()
        self.input = cache(self._input)

    def _input(self, m, k):
        """The distinct rows, and which of them each row is."""
        case, draws = self.case, Draws(self._seed + m + k)
        count = m if case.format == "fp8-block" else min(m, distinct_rows(2 * k))
        rows = draw_input(case, self.quantizer, float(self.whole), count, k, draws)
        if count == m:
            return rows, torch.arange(m)
        # The row with the tensor's peak comes only once.
        peak, order = rows.abs().amax(1).argmax(), shuffled(draws, count, m)
        order[order == peak] = (peak + 1) % count
        order[draws.python.choice([m - 1, m - 1, 0, m // 2])] = peak
        return rows, order


def room_for(problem, m, k, allocate, given):
    """A Quantized from `allocate(name, shape, dtype)` and `given(name, values)`."""
    case, element = problem.case, problem.quantizer.element
    down, across = quantized.BLOCKS[case.format]
    values = allocate("values", (m, k // 2 if element == "e2m1" else k), _STORED_AS[element])
    if case.rule == "given":
        scales = given("scales", problem.whole[None])
    else:
        grid = -(-m // down) if down else 1, -(-k // across) if across else 1
        scales = allocate("scales", grid, quantized.stored_scales(torch.ones(1), case.format).dtype)
    whole = given("global_scale", problem.whole)[0] if case.format == "nvfp4" else None
    return Quantized(values, scales, case.format, whole, case.rule)


class QuantizeStep(Step):
    def __init__(self, stage, problem, context, m, k):
        self._stage, self._problem, self._backend = stage, problem, context.backend
        case, (self._rows, self._order) = problem.case, problem.input(m, k)
        has_own_scales = quantized.BLOCKS[case.format][0] == 1 or case.rule == "given"
        self._padding = padding_row(stage, m) if has_own_scales else None
        self.x = place_rows(
            stage, "x", self._rows, self._order, far=case.far == "x", unwritten=self._padding
        )

        def allocate(name, shape, dtype):
            blank = stage.blank(shape, dtype)
            if dtype == torch.float32 and problem.case.format == "fp8-tensor":
                blank.fill_(1e37)  # an earlier call's maximum wins, where NaN might be ignored
            return stage.input(name, blank, case.far == "out" and name == "values", writable=True)

        self.out = room_for(problem, m, k, allocate, stage.input)

    def launch(self, _):
        with dirtying(self._stage, only_on_cpu=True):
            self._backend.quantize(self.x, self.out)

    def check(self, _):
        case, order = self._problem.case, self._order
        values, scales = self._stage.read("values"), self._stage.read("scales")
        has_rows = quantized.BLOCKS[case.format][0] == 1
        # A row with the bytes of an earlier one for the same input needs no second judgement.
        place = torch.arange(len(order))
        real = place if self._padding is None else place[place != self._padding]
        first = place.new_full((len(self._rows),), len(order) - 1)
        first = first.scatter_reduce(0, order[real], real, "amin")[order]
        is_new = first == place
        for part in (values, scales)[: 1 + has_rows]:
            as_bytes = part.contiguous().view(torch.uint8)
            is_new |= (as_bytes != as_bytes[first]).any(1)
        rows = real[is_new[real]]
        whole = self._problem.whole[0] if case.format == "nvfp4" else None
        scales = gathered(scales.contiguous(), rows) if has_rows else scales
        out = Quantized(gathered(values.contiguous(), rows), scales, case.format, whole, case.rule)
        sizes = "That was the call with M = {} and K = {}.".format(*self.x.shape)
        with saying(sizes) if case.then else nullcontext():
            judge(self._problem.quantizer, self._rows[order[rows]], out, rows)


def quantize_steps(stage, problem, context):
    return (QuantizeStep(stage, problem, context, *shape) for shape in problem.case.shapes)
