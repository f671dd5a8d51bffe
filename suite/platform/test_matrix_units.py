"""Matrix units accumulate as precisely as the error bounds assume."""

import pytest
import torch

from infercts.harness.cases.checks import assert_within
from reference.formats import FORMATS
from reference.mxfp4 import dequantize, quantize
from reference.rounding import FP32_STEP
from suite.common.drawing import Draws
from suite.platform.operands import multiply, own_format

pytestmark = [pytest.mark.platform, pytest.mark.silicon]

# The logits' bound takes sums of 23 bits for exact. No bound admits an fp8 dot, of which only
# exact products are asked.
LEAST_BITS = {"bf16": 23, "fp16": 23, "e2m1": 23, "fp8": 8}
MOST_BITS = 32
# Where a large product, its negative and a small one lie along K: apart, and side by side.
APART = [(0, 32, 64), (0, 127, 70), (40, 100, 3), (70, 127, 0), (5, 96, 37)]
TOGETHER = [(0, 1, 2), (0, 2, 1), (1, 2, 0), (0, 15, 8), (16, 31, 17)]


def accumulator_bits(probes, device, name):
    """Row n computes 2^14 - 2^14 + 2^(14 - n), which takes n + 1 bits in the worst order."""
    places = APART if name == "e2m1" else APART + TOGETHER
    a, b = torch.zeros(2, len(places), 1, 64, 128, dtype=torch.float64)
    n = torch.arange(64, dtype=torch.float64) % MOST_BITS
    small = (7 - (n / 2).floor()).exp2(), (7 - (n / 2).ceil()).exp2()
    for left, right, (plus, minus, third) in zip(a[:, 0], b[:, 0], places, strict=True):
        left[:, plus], left[:, minus], left[:, third] = 128, -128, small[0]
        right[:, plus], right[:, minus], right[:, third] = 128, 128, small[1]
    got, _ = multiply(probes, device, a, b, name)
    is_exact = (got.diagonal(dim1=1, dim2=2) == small[0] * small[1]).all(0)[:MOST_BITS]
    return int(is_exact.cumprod(0).sum())


def exact_operands(draws, name, steps, offset=0.0):
    x = draws.normal(4, steps, 64, 128) + offset
    if name == "e2m1":
        return dequantize(
            *quantize(x * draws.uniform(-6, 6, 4, steps, 64, 4).exp2().repeat_interleave(32, -1))
        )
    return FORMATS[name].nearest(x)


def exact_product(a, b):
    return torch.einsum("psmk,psnk->pmn", a, b)


@pytest.mark.parametrize("operands", LEAST_BITS)
def test_accumulator(rig, probes, operands):
    name, draws = own_format(rig, operands), Draws(rig.seed)
    bits = rig.figures["accumulator bits"] = accumulator_bits(probes, rig.device, name)
    a, b = exact_operands(draws, name, 1), exact_operands(draws, name, 1)
    got, want = multiply(probes, rig.device, a, b, name)[0], exact_product(a, b)
    rig.figures["error over row maximum"] = float(
        ((got - want).abs().amax(2) / want.abs().amax(2)).max()
    )
    assert bits >= LEAST_BITS[operands], f"{name} products are summed in {bits} bits"
    if operands != "fp8":
        bound = 128 * FP32_STEP * exact_product(a.abs(), b.abs())
        rig.bound_used = assert_within("product", got, want, bound)


@pytest.mark.parametrize("operands", ["bf16", "fp16"])
def test_long_sum_of_one_sign(rig, probes, operands):
    """Truncation adds up here, as in attention's product with V."""
    draws, steps = Draws(rig.seed), 32
    a, b = (exact_operands(draws, operands, steps, offset=5.0) for _ in "ab")
    bound = (steps * 128 / 8 + 32) * FP32_STEP * exact_product(a.abs(), b.abs())
    got, _ = multiply(probes, rig.device, a, b, operands)
    rig.bound_used = assert_within("product", got, exact_product(a, b), bound)
