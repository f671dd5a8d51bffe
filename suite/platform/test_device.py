"""The card is what its target file says, and loads what the compiler predicts."""

import copy
import re
from functools import partial
from unittest.mock import patch

import pytest
import torch

from infercts.compiling.process import build_in_subprocess
from infercts.harness.cases.checks import assert_identical
from infercts.protocol import FAMILIES
from infercts.results.records import Outcome
from infercts.targets import all_targets
from reference.formats import FORMATS
from suite.common.compiling import drive
from suite.platform.operands import multiply, own_format

pytestmark = [pytest.mark.platform, pytest.mark.silicon]


@pytest.fixture
def described(rig):
    """The file of the card that is here, whichever target is asked for."""
    name = rig.machine.card.target.name
    if name not in all_targets():
        rig.skip(Outcome.NOT_APPLICABLE, "this card has no target file")
    return all_targets()[name]


def test_limits_as_reported(rig, described):
    reported = rig.machine.card.target
    assert reported.warp_size == described.warp_size
    assert reported.shared_memory_bytes == described.shared_memory_bytes


def test_warp_width_as_compiled(rig, probes, described):
    x = torch.zeros(probes.BLOCK, device=rig.device)
    kernel = probes.accumulate[(1,)](x, x.clone(), probes.BLOCK)
    assert kernel.metadata.target.warp_size == described.warp_size


def test_a_launch_gets_all_the_shared_memory_and_no_more(rig, probes, described):
    from triton.compiler import make_backend
    from triton.runtime.errors import OutOfResources

    x, total = torch.ones(2, 32, device=rig.device)
    built = probes.accumulate.warmup(x, total, 32, grid=(1,), num_warps=1)

    def launch_with(shared_bytes):
        kernel = copy.copy(built)
        kernel.metadata = built.metadata._replace(shared=shared_bytes)
        kernel.packed_metadata = make_backend(built.metadata.target).pack_metadata(kernel.metadata)
        kernel[1, 1, 1](x, total, 32)

    launch_with(described.shared_memory_bytes)
    assert total.tolist() == [3.0] * 32
    with pytest.raises(OutOfResources, match="shared memory"):
        launch_with(described.shared_memory_bytes + 16)


def test_matrix_unit_reads_this_fp8(rig, probes, described):
    """https://github.com/sgl-project/sglang/pull/29479"""
    from infercts.compiling.resources import matrix_instructions

    name = own_format(rig, "fp8")
    values = torch.zeros(1, 1, 64, 128, dtype=torch.float64)
    values[..., :4] = FORMATS[name].values().nan_to_num().view(64, 4)
    unit = torch.eye(64, 128, dtype=torch.float64).expand_as(values)
    got, kernel = multiply(probes, rig.device, values, unit, name)
    assert_identical(name, got + 0, values[:, 0, :, :64] + 0)
    # The other flavour would be widened in software, and give the same values.
    used = matrix_instructions(kernel)
    assert any(re.search("e4m3|fp8|f8f6f4", x) for x in used), f"{name} is multiplied by {used}"


@pytest.mark.parametrize("subject", FAMILIES)
def test_builds_predict_the_kernels_that_load(rig, probes, described, subject):
    """With the builtin kernels, whatever the backend."""
    from triton.runtime import JITFunction

    predicted, error, _ = build_in_subprocess(
        partial(drive, "builtin", described, [subject]), described, is_here=True
    )
    assert not error
    loaded, run = {}, JITFunction.run

    def run_and_note(*args, **kwargs):
        kernel = run(*args, **kwargs)
        loaded[kernel.hash] = (
            kernel.name,
            kernel.metadata.shared,
            kernel.n_regs,
            4 * kernel.n_spills,
        )
        return kernel

    with patch.object(JITFunction, "run", run_and_note):
        rig.when_there_is_room(lambda: [*drive("builtin", described, [subject])])
    figures = [(b.kernel, b.shared_bytes, b.registers, b.spill_bytes) for b in predicted]
    assert figures
    assert figures == list(loaded.values())
    rig.figures["kernels"] = len(figures)
