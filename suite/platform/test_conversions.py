"""Conversions round to nearest, ties to even: for every value of a source of 16 bits or fewer."""

from itertools import permutations

import pytest
import torch

from infercts.harness.cases.checks import assert_identical
from reference.formats import FORMATS
from suite.common.drawing import Draws
from suite.platform.operands import DTYPES, from_codes, multiply, own_format, values_of

pytestmark = [pytest.mark.platform, pytest.mark.silicon]

TYPES = "fp32", "bf16", "fp16", "fp8"
each_pair = pytest.mark.parametrize(("source", "result"), list(permutations(TYPES, 2)))


def inputs(source, result, seed):
    """All of a small type. Of fp32, whatever is near a rounding boundary, and a sample beside."""
    if source != "fp32":
        codes = torch.arange(2 * FORMATS[source].sign_bit)
        return from_codes(codes.repeat(max(1, 1024 // len(codes))), source)
    form, draws = FORMATS[result], Draws(seed)
    edges = torch.cat([form.midpoints(), -form.midpoints(), form.values()]).float()
    near = [(edges.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    any_bits = draws.bytes(0, 256, 2**18).view(torch.float32)
    x = torch.cat([*near, torch.tensor([torch.inf, -torch.inf]), any_bits])
    return x[: len(x) // 1024 * 1024]


def assert_rounded(got, x, result):
    want = x if result == "fp32" else FORMATS[result].nearest(x)
    if result != "fp32" and not FORMATS[result].has_infinity:
        # Out of range, these formats may saturate, or give NaN.
        largest = FORMATS[result].values().nan_to_num().max()
        want = torch.where(want.isinf() & got.isnan(), torch.nan, want.clamp(-largest, largest))
    got, want = (values.masked_fill(values.isnan(), torch.nan) for values in (got, want))
    assert_identical(result, got, want, lambda index: f"from {float(x[index])!r}")


def check_conversion(rig, source, result, convert):
    source, result = own_format(rig, source), own_format(rig, result)
    x = inputs(source, result, rig.seed)
    got = convert(x.to(rig.device), DTYPES[result])
    assert_rounded(values_of(got, result), values_of(x, source), result)


@each_pair
def test_triton(rig, probes, source, result):
    def convert(x, dtype):
        out = torch.empty_like(x, dtype=dtype)
        probes.convert[(len(x) // probes.BLOCK,)](x, out, probes.BLOCK)
        return out

    check_conversion(rig, source, result, convert)


@each_pair
def test_torch(rig, source, result):
    check_conversion(rig, source, result, lambda x, dtype: x.to(dtype))


@pytest.mark.parametrize("source", TYPES)
def test_to_fp4(rig, probes, source):
    """Up to 6, as a scale that rounds up leaves them. Zero may have either sign."""
    source, card = own_format(rig, source), rig.machine.card
    x = inputs(source, "e2m1", rig.seed)
    out = torch.empty(len(x), dtype=torch.uint8, device=rig.device)
    arch = card.target.arch if card else "cpu"
    probes.convert_to_fp4[(len(x) // probes.BLOCK,)](x.to(rig.device), out, arch, probes.BLOCK)
    values = values_of(x, source)
    values, got = (
        t[values.abs() <= 6] for t in (values, FORMATS["e2m1"].values()[out.cpu().long()])
    )
    want = FORMATS["e2m1"].nearest(values)
    assert_identical("e2m1", got + 0, want + 0, lambda index: f"from {float(values[index])!r}")


def test_from_fp4(rig, probes):
    """Every code under every promised scale, as the matrix unit reads it: times a unit matrix."""
    own_format(rig, "e2m1")
    exponents = (torch.arange(256, dtype=torch.float64).clamp(1, 252) - 127).view(4, 1, 64, 1)
    values = FORMATS["e2m1"].values().repeat(8) * exponents.exp2()
    # Each product is brought to the middle of fp32's range.
    back = (-exponents.mean(2, keepdim=True).round()).exp2()
    unit = torch.eye(64, 128, dtype=torch.float64) * back
    got, _ = multiply(probes, rig.device, values, unit, "e2m1")
    assert_identical("value", got + 0, (values * back)[:, 0, :, :64] + 0)
