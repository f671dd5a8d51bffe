"""The compile case fails what would not launch, and nothing else; the builtin tiles fit."""

import subprocess
import sys

import pytest

from infercts.harness.rig import CaseFailure
from infercts.results.records import Evidence
from infercts.targets import target_named
from suite.platform import test_compile as compile_cases

pytestmark = pytest.mark.selftest


def test_kernel_over_the_limit_fails(rig_with, tmp_path):
    rig = rig_with("suite.selftest.greedy_backends:TooLarge")
    with pytest.raises(CaseFailure, match=r"square needs [\d,]+ bytes .* sm120 has 101,376"):
        compile_cases.test_kernels_fit(rig, target_named("sm120"), tmp_path)


def test_autotuned_kernel_passes_if_one_config_fits(rig_with, tmp_path):
    rig = rig_with("suite.selftest.greedy_backends:Autotuned")
    compile_cases.test_kernels_fit(rig, target_named("sm120"), tmp_path)
    assert rig.evidence is Evidence.COMPILED


@pytest.mark.parametrize("target", ["sm120", "cdna4", "cdna3"])
def test_widest_tiles_fit_targets_with_less_shared_memory_than_hopper(target):
    """The first shape is https://github.com/vllm-project/vllm/pull/54013's."""
    program = f"""
from suite.platform.builds import *
target = target_named({target!r})
decodes = [
    DECODE.but(heads=(16, 1), head_size=(576, 512), fp8=True),
    DECODE.but(heads=(16, 1), head_size=(576, 512)),
    DECODE.but(requests=((200, 200),), head_size=256, splits=1),
    DECODE.but(requests=((200, 200),), head_size=(192, 128), splits=1),
]
builds = build_all(load_backend("builtin"), target, decodes)
print(max(build.shared_bytes for build in builds) / target.shared_memory_bytes)
"""
    share = subprocess.check_output(
        [sys.executable, "-c", program], env=compile_cases.compiler_environment()
    )
    assert 0 < float(share) <= 1
