"""The interpreter's bounds checks, undefined lanes and program order."""

import pytest
import torch

from infercts.harness.cases.machine import this_machine
from infercts.harness.cases.memory import Buffer, Layout

pytestmark = [
    pytest.mark.selftest,
    pytest.mark.skipif(bool(this_machine().card), reason="strays would be real on a GPU"),
]


@pytest.fixture
def view():
    """Elements 8 to 11 and 16 to 19 of 32."""
    return torch.zeros(4, 8, dtype=torch.int32)[1:3, :4]


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
@pytest.mark.parametrize("offset", [-1, 4, 7, 12], ids=["before", "gap", "gap-end", "after"])
def test_stray_access_is_refused(kernels, view, offset, access):
    with pytest.raises(Exception, match=rf"{access} of 1 elements outside.*`memory`"):
        kernels.touch[(1,)](view, offset, 1, access)
    assert not view._base.any()


@pytest.mark.parametrize("offset", [0, 3, 8, 11])
def test_each_corner_is_allowed(kernels, view, offset):
    kernels.touch[(1,)](view, offset, 1, "store")
    assert view._base.flatten().nonzero().tolist() == [[8 + offset]]


def test_masked_lanes_may_point_anywhere(kernels, view):
    kernels.touch[(1,)](view, 10**6, 1, "masked")
    assert not view._base.any()


def test_offset_that_wraps_in_32_bits_is_refused(kernels):
    far = Buffer(torch.zeros(9, 4, dtype=torch.float16), Layout(far=True), torch.device("cpu"), 0)
    assert far.tensor.stride(0) < 2**31 <= 8 * far.tensor.stride(0)
    with pytest.raises(Exception, match="outside every argument"):
        kernels.touch[(1,)](far.tensor, 8, far.tensor.stride(0), "load")


def test_masked_load_without_other_is_nan(kernels):
    result = torch.zeros(4)
    kernels.load_half[(1,)](torch.ones(4), result)
    assert result.isnan().tolist() == [False, False, True, True]


@pytest.mark.parametrize("programs", [2, 3, 16])
def test_each_program_runs_once_out_of_order(kernels, programs):
    tickets = torch.zeros(programs, dtype=torch.int32)
    kernels.take_tickets[(programs,)](torch.zeros(1, dtype=torch.int32), tickets)
    assert sorted(tickets.tolist()) == list(range(programs)) != tickets.tolist()


def test_autotuned_kernel_runs_once_with_its_first_config(kernels):
    import triton

    configs = [triton.Config({"ACCESS": access}) for access in ("atomic", "load")]
    counter = torch.zeros(1, dtype=torch.int32)
    triton.autotune(configs, key=[])(kernels.touch)[(1,)](counter, 0, 1)
    assert counter.item() == 1
