"""The platform cases pass on a right machine, which the interpreter is, and fail on a wrong one."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from infercts import check_kernels
from infercts.harness.cases.checks import Mismatch
from suite.platform import test_conversions as conversions
from suite.platform import test_execution as execution
from suite.platform import test_matrix_units as matrix_units
from suite.platform.conftest import probes  # noqa: F401

pytestmark = pytest.mark.selftest


@pytest.fixture
def run(rig, probes):  # noqa: F811
    return lambda case, *arguments: case(rig, probes, *arguments)


@conversions.each_pair
def test_conversions_pass(rig, run, source, result):
    run(conversions.test_triton, source, result)
    conversions.test_torch(rig, source, result)


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (conversions.test_to_fp4, ["fp32"]),
        (conversions.test_to_fp4, ["bf16"]),
        (conversions.test_from_fp4, []),
        *((matrix_units.test_accumulator, [name]) for name in matrix_units.LEAST_BITS),
        (matrix_units.test_long_sum_of_one_sign, ["fp16"]),
        (execution.test_atomics_lose_nothing, []),
        (execution.test_stores_before_a_release_are_seen_after_it, []),
        (execution.test_addresses_past_4_gib, []),
        (execution.test_repeated_launches_give_the_same_bits, []),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
def test_other_cases_pass(run, case, arguments):
    run(case, *arguments)


def truncate(x, dtype):
    return (x.view(torch.int32) & -(2**16)).view(torch.float32).to(dtype)


def round_twice(x, dtype):
    return x.half().to(dtype)


def flush(x, dtype):
    return x.where(~(x.abs() < torch.finfo(dtype).tiny), x * 0).to(dtype)


@pytest.mark.parametrize(
    ("convert", "result"), [(truncate, "bf16"), (round_twice, "fp8"), (flush, "fp16")]
)
def test_wrong_conversion_fails(rig, convert, result):
    with pytest.raises(Mismatch, match="from"):
        conversions.check_conversion(rig, "fp32", result, convert)


class NarrowMatrixUnit:
    """Cuts each product to 14 bits below the largest."""

    def __getitem__(self, grid):
        def multiply(a, b, out, steps, **_):
            terms = a.double()[:, 0, :, None] * b.double()[:, 0, None]
            unit = (terms.abs().amax(-1, keepdim=True).clamp(min=1e-9).log2().floor() - 13).exp2()
            out.copy_(((terms / unit).trunc() * unit).sum(-1))

        return multiply


def test_narrow_accumulator_is_measured_and_fails(rig):
    with pytest.raises(AssertionError, match="summed in 14 bits"):
        matrix_units.test_accumulator(rig, SimpleNamespace(multiply=NarrowMatrixUnit()), "bf16")


def launch_fp4_probes(arch):
    from suite.platform import probes as kernels

    codes = torch.zeros(64, 64, dtype=torch.uint8, device="cuda")
    floats = torch.zeros(64, 64, device="cuda")
    kernels.convert_to_fp4[(1,)](floats, codes, arch, kernels.BLOCK)
    kernels.multiply_fp4[(1,)](codes, codes, codes, codes, floats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "arch"), [("sm120", "sm_120"), ("sm121", "sm_121"), ("cdna4", "gfx950")]
)
def test_fp4_probes_build_for_the_cards_that_have_the_instructions(target, arch):
    assert len(check_kernels(partial(launch_fp4_probes, arch), target)) == 2
