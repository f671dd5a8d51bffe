"""MXFP4 quantisation on its own: what describes a case, its inputs, and its step."""

import math
from typing import Literal

import torch

from infercts.harness.cases.checks import assert_identical
from infercts.harness.cases.steps import Step
from infercts.protocol import Needs
from reference.mxfp4 import GROUP, MAGNITUDES, MIDPOINTS, meaningful_bits, quantize
from suite.common.case import ServingCase
from suite.common.drawing import Draws, draw_serving, inside
from suite.indexer.checks import (
    assert_bytes,
)

DTYPES = ("bfloat16", "float16", "float32")
_MOST_INTERPRETED_GROUPS = 40_000


class QuantizeCase(ServingCase, frozen=True, kw_only=True):
    inputs: str = "noise"
    among: str | None = None  # special inputs, which take the place of a third of the noise
    dtype: str | None = None
    shape: tuple[int, ...] = (9, 128)  # noise has it; other inputs take its last dimension
    far: Literal["x", "values", "scales"] = "x"

    def settled(self, context):
        return self.but(dtype=self.dtype or inside(DTYPES, context.scope.dtypes)[0])

    @property
    def is_large(self):
        return math.prod(self.shape) // GROUP > _MOST_INTERPRETED_GROUPS

    @property
    def needs(self):
        return Needs(self.features({}), self.dtype, self.shape[-1])


def draw_quantize_case(choose, context):
    scope = context.scope
    leading = [choose([1, 2, 3, 5, 17]) for _ in range(choose([1, 2, 0]))]
    return QuantizeCase(
        dtype=choose(inside(DTYPES, scope.dtypes)),
        shape=(*leading, choose(inside([32, 64, 128, 160, 512], scope.head_sizes))),
        **draw_serving(choose, scope),
    )


def finite_values(dtype):
    """All of a 16-bit type's, in rising order. For fp32, bf16's."""
    half = torch.bfloat16 if dtype == torch.float32 else dtype
    values = torch.arange(-(2**15), 2**15).short().view(half).double()
    return values[values.isfinite()].sort().values


def neighbours(x, dtype):
    """Each value, and the next below and above it in the type."""
    bits = x.to(dtype).view({2: torch.int16, 4: torch.int32}[dtype.itemsize])
    near = torch.stack([bits - 1, bits, bits + 1], -1).view(dtype).double()
    return near.nan_to_num(0, 0, 0)


def powers_of_two(dtype):
    """Every scale that a group of this type can have."""
    info = torch.finfo(dtype)
    least, most = (int(torch.tensor(x).double().log2()) for x in (info.tiny * info.eps, info.max))
    return torch.arange(max(least - 2, -126), most, dtype=torch.float64).exp2()


def under_maxima(maxima, others, draws):
    """Groups of `others`, in which one place anywhere holds the maximum."""
    groups = torch.cat([maxima[:, None], others], 1)
    return groups.gather(1, draws.uniform(0, 1, *groups.shape).argsort(1))


def in_groups(values, size):
    return torch.cat([values, values[: -len(values) % size]]).view(-1, size)


def every_value(draws, dtype):
    """Beside its neighbours, and again beside maxima that bring it to each of the lower codes."""
    others = in_groups(finite_values(dtype), GROUP - 1)
    largest, most = others.abs().amax(1), torch.finfo(dtype).max
    factors = 1, 2, 4, 8, 16
    return torch.cat([under_maxima((largest * f).clamp(max=most), others, draws) for f in factors])


def every_maximum(draws, dtype):
    maxima = finite_values(dtype)
    maxima = maxima[maxima >= 0]
    maxima *= draws.uniform(-1, 1, len(maxima)).sign()
    return under_maxima(maxima, maxima[:, None] * draws.uniform(-1, 1, len(maxima), 31), draws)


def midpoints(draws, dtype):
    """https://github.com/ROCm/aiter/issues/974"""
    scales = powers_of_two(dtype)[:-1]
    near = neighbours(scales[:, None] * torch.cat([MIDPOINTS, MAGNITUDES[1:4]]), dtype).flatten(1)
    others = torch.cat([near, torch.zeros(len(near), 1)], 1)
    return torch.cat([under_maxima(6 * scales, sign * others, draws) for sign in (1, -1, 1, -1)])


def scale_boundaries(draws, dtype):
    """Six times a power of two still fits its scale, and the next value does not."""
    edges = powers_of_two(dtype)[:, None] * torch.tensor([6.0, 4.0])
    maxima = neighbours(edges.clamp(max=torch.finfo(dtype).max), dtype).flatten()
    maxima = torch.cat([maxima, -maxima])
    return under_maxima(maxima, maxima[:, None] * draws.uniform(-1, 1, len(maxima), 31), draws)


def zeros(draws, dtype):
    """Groups of zeros of either sign, among groups with one value, and whole ones."""
    groups = draws.normal(64, GROUP)
    groups[::4], groups[1::4] = 0.0, groups[1::4] * 0.0
    groups[2::4] *= draws.uniform(0, 1, 16, GROUP).argsort(1) == 0
    return groups[draws.permutation(64)]


def extremes(draws, dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([info.tiny * info.eps * n for n in (1, 7)], dtype=torch.float64)
    ends = [info.tiny * n for n in (0.5, 1, 3, 6, 7)] + [info.max / n for n in (1, 1.3, 1.4, 2)]
    maxima = torch.cat([sizes, torch.tensor(ends, dtype=torch.float64)]).repeat(4)
    return under_maxima(maxima, maxima[:, None] * draws.uniform(-1, 1, len(maxima), 31), draws)


SPECIAL = {
    inputs.__name__.replace("_", "-"): inputs
    for inputs in (every_value, every_maximum, midpoints, scale_boundaries, zeros, extremes)
}


def inputs_of(case, seed):
    draws, dtype = Draws(seed), getattr(torch, case.dtype)
    if case.inputs in SPECIAL:
        return in_groups(SPECIAL[case.inputs](draws, dtype).flatten(), case.shape[-1]).to(dtype)
    groups = draws.normal(*case.shape[:-1], case.shape[-1] // GROUP, GROUP)
    groups *= draws.uniform(-8, 8, *groups.shape[:-1], 1).exp2()
    if case.among:
        special, replaced = SPECIAL[case.among](draws, dtype), groups.view(-1, GROUP)[::3]
        replaced[:] = special[draws.uniform(0, len(special), len(replaced)).long()]
    return groups.flatten(-2).to(dtype)


class QuantizeProblem:
    def __init__(self, case, seed, context):
        self.case, self.x = case, inputs_of(case, seed)
        self.values, self.scales = quantize(self.x.double())

    def locate(self, index):
        pair = self.x[index[:-1]][2 * index[-1] :][:2].tolist()
        return f"of {pair}, under the scale byte {int(self.scales[index[:-1]][index[-1] // 16])}"


class QuantizeStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._problem, self._backend = stage, problem, context.backend
        far = problem.x.dim() > 1 and len(problem.x) < 64 and problem.case.far
        self._arguments = (
            stage.input("x", problem.x, far == "x"),
            # Complements, so that a byte left unwritten cannot be right by chance.
            stage.input("values", ~problem.values, far == "values", writable=True),
            stage.input("scales", ~problem.scales, far == "scales", writable=True),
        )

    def launch(self, _):
        self._backend.mxfp4_quantize(*self._arguments)

    def check(self, _):
        want, got = self._problem, self._stage.read("values")
        assert_identical("scales", self._stage.read("scales"), want.scales)
        assert_bytes("values", got, want.values, meaningful_bits(want.values), want.locate)
