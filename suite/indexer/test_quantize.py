"""MXFP4 quantisation on its own, bit for bit but for the sign of zero."""

import random
from typing import Literal

import pytest
import torch

from infercts.harness.cases.checks import assert_identical
from infercts.harness.cases.explore import explore
from infercts.protocol import Condition
from reference.mxfp4 import GROUP, MAGNITUDES, MIDPOINTS, meaningful_bits, quantize
from suite.drawing import CONTIGUOUS, PLAIN, Draws, ServingCase, draw_serving, inside, outside
from suite.indexer.checks import assert_bytes
from suite.naming import named

pytestmark = pytest.mark.indexer

DTYPES = ("bfloat16", "float16", "float32")
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
_MOST_INTERPRETED_GROUPS = 40_000


class Case(ServingCase, frozen=True, kw_only=True):
    inputs: str = "noise"
    dtype: str | None = None
    shape: tuple[int, ...] = (9, 128)  # noise has it; other inputs take its last dimension
    far: Literal["x", "values", "scales"] = "x"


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
    return (groups * draws.uniform(-8, 8, *groups.shape[:-1], 1).exp2()).flatten(-2).to(dtype)


def check(rig, case):
    scope = rig.scope("mxfp4_quantize")
    case = case.but(dtype=case.dtype or inside(DTYPES, scope.dtypes)[0])
    rare = [condition.value for condition in case.also]
    rig.require_in_scope(outside(scope, rare, dtypes=case.dtype, head_sizes=case.shape[-1]))
    x = inputs_of(case, rig.seed + case.seed)
    values, scales = quantize(x.double())

    def locate(index):
        pair = x[index[:-1]][2 * index[-1] :][:2].tolist()
        return f"of {pair}, under the scale byte {int(scales[index[:-1]][index[-1] // 16])}"

    def attempt(stage):
        far = x.dim() > 1 and len(x) < 64 and case.far
        arguments = (
            stage.input("x", x, far == "x"),
            # Complements, so that a byte left unwritten cannot be right by chance.
            stage.input("values", ~values, far == "values", writable=True),
            stage.input("scales", ~scales, far == "scales", writable=True),
        )

        def verify(_):
            assert_identical("scales", stage.read("scales"), scales)
            assert_bytes("values", stage.read("values"), values, meaningful_bits(values), locate)

        return stage.run(lambda _: rig.backend.mxfp4_quantize(*arguments), verify, earlier={})

    rig.trial(case, attempt, case.conditions, large=scales.numel() > _MOST_INTERPRETED_GROUPS)


@each_dtype
@pytest.mark.parametrize("inputs", SPECIAL)
def test_values(rig, inputs, dtype):
    size = inside([128], rig.scope("mxfp4_quantize").head_sizes)[0]
    check(rig, Case(inputs=inputs, dtype=dtype, shape=(size,)))


@named(
    "shape",
    {
        "one-group": (32,),
        "no-rows": (0, 128),
        "three-groups": (5, 96),
        "heads": (7, 3, 128),
        "five-dimensions": (2, 3, 1, 5, 64),
        "wide": (3, 7168),
        "many-rows": (70_001, 32),
    },
)
def test_shape(rig, shape):
    check(rig, Case(shape=shape))


@named(
    "case",
    {
        "plain": Case(off=PLAIN),
        "contiguous": Case(off=CONTIGUOUS),
        "odd-strides": Case(shape=(5, 3, 128), also=(Condition.ODD_STRIDES,)),
        "reuse": Case(also=(Condition.REUSE,)),
        "values-at-huge-offsets": Case(far="values"),
        "scales-at-huge-offsets": Case(far="scales"),
    },
)
def test_serving(rig, case):
    check(rig, case)


def draw_case(choose, scope):
    leading = [choose([1, 2, 3, 5, 17]) for _ in range(choose([1, 2, 0]))]
    return Case(
        dtype=choose(inside(DTYPES, scope.dtypes)),
        shape=(*leading, choose(inside([32, 64, 128, 160, 512], scope.head_sizes))),
        **draw_serving(choose, scope),
    )


@pytest.mark.parametrize("draw", range(6))
def test_seeded(rig, draw):
    check(rig, draw_case(random.Random(rig.seed).choice, rig.scope("mxfp4_quantize")))


def test_any_tensor_matches_the_oracle(rig):
    scope = rig.scope("mxfp4_quantize")
    explore(rig, Case, lambda choose: draw_case(choose, scope), lambda case: check(rig, case))
