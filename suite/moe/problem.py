"""A case's numbers and its right answer, and the judge of any layer's output."""

import math

import torch

from infercts import Experts, Glu
from infercts.harness.cases.checks import assert_within
from reference import experts as oracle
from reference.quantized import dequantize
from suite.common.drawing import Draws
from suite.moe.choices import Choices
from suite.moe.lattice import Lattice
from suite.moe.matrices import one_in_each_row, random_matrices

_SELECTED_SIZE = 12  # of gate_up's largest elements, which is past every limit
_NORM_MARGIN = 1.5


class Problem:
    """`layer` has the live experts alone. No redraw changes it, since a backend may copy it."""

    def __init__(self, case, seed, context):
        self.case, draws, roundings = case, Draws(seed), context.scope.roundings
        fp8 = getattr(torch, f"float8_{context.target.fp8}", None)
        of_layer = Draws(draws.python.getrandbits(32))
        self.padding_rows = draws.python.choice([3, 5])
        self.choices = Choices(case, draws)
        among_live, dtype = self.choices.among_live, getattr(torch, case.dtype)
        if case.is_lattice:
            lattice = Lattice(case, of_layer, fp8)
            self.layer, (self.x, self.weights) = lattice.layer, lattice.tokens(draws)
            how = arithmetic(self.layer, dtype, roundings)
            self.want, self.bound = lattice.answer(among_live, self.weights, how)
            return
        self.layer, is_dense = (
            random_layer(of_layer, case, fp8, case.live_experts),
            case.pattern == "normal",
        )
        how = arithmetic(self.layer, dtype, roundings, norm=1 + is_dense)
        is_quantized = bool(how.fp8_activations or how.fp4_activations)
        x = (
            draws.normal(case.tokens, case.hidden)
            if is_dense
            else _one_hot(draws, case, is_quantized)
        )
        self.x = (x * case.gain * 2.0**case.shift).to(dtype)
        self.weights = draws.uniform(0.05, 2.5, case.tokens, case.chosen).float()
        if case.signed_weights:
            self.weights *= draws.bytes(0, 3, case.tokens, case.chosen).float() - 1
        is_fixed = not is_dense and math.log2(case.gain).is_integer()
        self.want, self.bound = answer(self.x, self.layer, among_live, self.weights, how, is_fixed)


def _one_hot(draws, case, powers_of_two):
    """Every fifth row is all zeros, whose scale a quantiser must not divide by."""
    token = torch.arange(case.tokens)
    values = (2 * draws.bytes(0, 2, case.tokens).double() - 1) * (token % 5 != 4)
    values *= torch.exp2(-draws.bytes(0, 2, case.tokens).double())
    if not powers_of_two:
        values *= draws.uniform(0.75, 1.5, case.tokens)
    columns = draws.permutation(case.hidden)[token % case.hidden, None]
    return torch.zeros(case.tokens, case.hidden).double().scatter_(1, columns, values[:, None])


def random_layer(draws, case, fp8, experts):
    """For x of about 2^shift, the gate and up values reach a few units."""
    hidden, width, is_dense = case.hidden, case.width, case.pattern == "normal"
    sizes = (6 * hidden**-0.5, 3 * width**-0.5) if is_dense else (_SELECTED_SIZE, 1)
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    gate_up, down = (
        random_matrices(draws, case, fp8, shape, size, every_code=not is_dense)
        for shape, size in zip(shapes, (sizes[0] / 2**case.shift, sizes[1]), strict=True)
    )

    def bias(rows):
        return (
            (draws.normal(experts, rows) / 2).to(getattr(torch, case.dtype)) if case.bias else None
        )

    # Calibrated to leave room: x's is a power of two over the format's largest value.
    largest = {"nvfp4": 6 * 256, "fp8-tensor": 128}.get(case.format)
    of_x, of_h = 2.0 ** math.ceil(math.log2(case.gain) + case.shift + 3), 700 * case.gain**2
    device = getattr(down, "scales", down).device
    return Experts(
        gate_up=gate_up,
        down=down if is_dense else one_in_each_row(draws, down),
        gate_up_bias=bias(2 * width),
        down_bias=bias(hidden),
        glu=Glu(*case.glu),
        input_scales=largest and torch.tensor([of_x, of_h], device=device) / largest,
    )


def arithmetic(layer, dtype, roundings, norm=1):
    """A declared rounding counts only for the formats that it can belong to."""
    format, scales = getattr(layer.down, "format", ""), layer.input_scales
    has_fp4 = format == "mxfp4" or (format == "nvfp4" and scales is not None)
    return oracle.Arithmetic(
        dtype=dtype,
        glu=(layer.glu.alpha, layer.glu.beta, layer.glu.limit),
        fp8_activations=bool(format) and "quantized-activations" in roundings,
        fp4_activations=format if has_fp4 and "fp4-activations" in roundings else None,
        rounds_weights=bool(format) and "16-bit-weights" in roundings,
        input_scales=None if scales is None else tuple(scales.tolist()),
        norm=norm,
    )


def answer(x, layer, local_ids, weights, how, x_is_a_fixed_point=False):
    """The layer may be on a device. Only the chosen experts are fetched."""

    def exact(matrices, number):
        if isinstance(matrices, torch.Tensor):
            return matrices[number].cpu().double()
        own = matrices.select(number)
        whole = None if own.global_scale is None else own.global_scale.cpu()
        return dequantize(own.values.cpu(), own.scales.cpu(), own.format, whole)

    def expert(number):
        parts = layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias
        return oracle.Expert(*(0.0 if x is None else exact(x, number) for x in parts))

    return oracle.experts(x.double(), expert, local_ids, weights.double(), how, x_is_a_fixed_point)


def assert_rows_within(name, got, want, bound):
    """For dense random input, where errors add as independent ones do: each row's is limited."""
    error = (got.double() - want).square().sum(1).sqrt()
    limit = _NORM_MARGIN * bound.square().sum(1).sqrt()
    return assert_within(f"the error's norm in {name}", error, torch.zeros_like(limit), limit)


def judge_experts(x, layer, ids, weights, got, roundings):
    """For any dense input, given the layer before packing. All else is on the host."""
    if layer.expert_map is not None:
        ids = layer.expert_map.cpu()[ids.clamp(min=0)].where(ids >= 0, -1)
    how = arithmetic(layer, x.dtype, roundings, norm=2)
    return assert_rows_within("out", got, *answer(x, layer, ids, weights, how))
