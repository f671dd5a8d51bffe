"""The compile cases fail what would not launch, and nothing else; the builtin kernels are lean."""

import re
from functools import partial

import msgspec
import pytest

from infercts import check_kernels
from infercts.compiling.process import build_in_subprocess
from infercts.compiling.resources import multiplies_fp4_natively
from infercts.errors import InputError
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import FAMILIES
from infercts.results.records import Evidence, FailureKind
from infercts.targets import target_named
from suite.common.compiling import drive
from suite.platform import test_compile as compile_cases

pytestmark = pytest.mark.selftest

GREEDY = "suite.selftest.backends.greedy"


@pytest.fixture
def greedy():
    from suite.selftest.backends import (
        greedy as greedy_backends,  # a qualification of others needs no Triton
    )

    return greedy_backends


@pytest.mark.slow
def test_command_shows_a_kernel_over_the_limit(shell):
    finished = shell("infercts", "compile", "--target", "sm120", "--backend", f"{GREEDY}:TooLarge")
    assert finished.returncode == 1
    assert re.search(r"FAIL +square +4096 channels +[\d,]+ \(\d+%\) .* mma", finished.stdout)
    assert re.search(r"needs [\d,]+ bytes of shared memory, and sm120 has 101,376", finished.stdout)


@pytest.mark.slow
def test_command_passes_nothing_without_a_triton_kernel(shell):
    finished = shell("infercts", "compile", "--target", "cdna4", "--backend", "torch")
    assert finished.returncode == 0
    assert finished.stdout.count("not-applicable: the backend launches no Triton kernel") == len(
        FAMILIES
    )
    assert finished.stdout.endswith("Not applicable: nothing was checked.\n")


def test_compile_error_fails(pytestconfig, rig_with):
    rig = rig_with(f"{GREEDY}:DoesNotCompile")
    with pytest.raises(
        CaseFailure, match=r"(?s)ragged .* does not compile for gfx950.*power of 2"
    ) as failure:
        compile_cases.test_kernels_fit(pytestconfig, rig, "sconv", target_named("cdna4"))
    assert failure.value.kind is FailureKind.ERROR


@pytest.mark.parametrize("backend", ["Autotuned", "AsksTheCard"])
def test_tile_that_the_card_would_get_is_the_one_judged(pytestconfig, rig_with, backend):
    rig = rig_with(f"{GREEDY}:{backend}")
    compile_cases.test_kernels_fit(pytestconfig, rig, "sconv", target_named("sm120"))
    assert (rig.evidence, rig.backend.called) == (Evidence.COMPILED, {"sconv"})
    assert 0 < max(build.shared_bytes for build in rig.builds) <= 2 * 2 * 64 * 64


@pytest.mark.slow
def test_fp4_that_falls_back_fails(greedy):
    claims_fp4 = msgspec.structs.replace(target_named("sm90"), fp4_dot="scaled")
    (build,) = build_in_subprocess(greedy.launch_fp4_product, claims_fp4).builds
    assert "falls back from sm90's FP4 instruction" in build.problem


@pytest.mark.slow
def test_check_kernels(greedy):
    launch = partial(greedy.launch_square, 512)
    (build,) = check_kernels(launch, "sm90")
    assert (build.kernel, build.shared_bytes) == ("square", 2 * 64 * 512 * 2)
    with pytest.raises(AssertionError, match=r"square needs .* and sm120 has 101,376"):
        check_kernels(partial(greedy.launch_square, 1024), "sm120")
    with pytest.raises(AssertionError, match="nothing was checked"):
        check_kernels(dict, "sm120")
    with pytest.raises(InputError, match="must be a module's function"):
        check_kernels(lambda: None, "sm120")


@pytest.mark.slow
def test_spill_in_a_loop_is_seen(greedy):
    (build,) = check_kernels(greedy.launch_crowded_loop, "sm90")
    assert build.spills_in_loop


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm120", "sm121", "sm90", "cdna4", "cdna3"])
def test_builtin_kernels_spill_in_no_loop_and_use_fp4_units(name):
    target = target_named(name)
    builds, error, _ = build_in_subprocess(partial(drive, "builtin", target, [*FAMILIES]), target)
    assert not error
    assert [build for build in builds if build.spills_in_loop] == []
    products = [build for build in builds if build.kernel == "multiply"]  # dense, and of experts
    assert all(build.matrix for build in products)
    of_fp4 = [build for build in products if build.shape.startswith("mxfp4")]
    of_fp4 += [build for build in builds if build.kernel == "score" and "fp8" not in build.shape]
    assert {"mxfp4", "mxfp4, 16 rows"} < {build.shape for build in of_fp4}
    native = {multiplies_fp4_natively(build.matrix) for build in of_fp4}
    assert native == {name in ("sm120", "cdna4")}
