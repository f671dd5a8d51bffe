"""What the builtin kernels need of the code that Triton builds for CDNA cards."""

import re
from functools import partial
from unittest.mock import patch

import pytest
import torch

from infercts import check_kernels

pytestmark = [pytest.mark.selftest, pytest.mark.slow]

# Between the wait and the barrier there must be no further access to global memory.
WAIT_THEN_BARRIER = re.compile(
    r"ASMSTART\s+s_waitcnt vmcnt\(0\)(?:(?!(?:global|buffer)_(?:load|store)).)*?s_barrier", re.S
)


def launch_kernels_with_barriers(barriers):
    from infercts.compiling import capture
    from infercts.kernels.device import is_cdna
    from infercts.kernels.indexer.candidates_kernel import mark_candidates
    from infercts.kernels.indexer.topk import topk

    ids, marks = torch.zeros(128, 512, dtype=torch.int32), torch.zeros(128, 2**14)
    with patch.object(capture, "measure", wraps=capture.measure) as measure:
        topk(marks, ids[:, 0], ids)
        sizes = {"POOL": 512, "ROWS": 1, "SWEEP": 1024}
        mark_candidates[(1,)](ids, 512, 1, ids, 512, marks, 2**14, 1, 8, **sizes, CDNA=is_cdna())
    kernels = [call.args[0] for call in measure.call_args_list]
    waits = {k.name: len(WAIT_THEN_BARRIER.findall(k.asm["amdgcn"])) for k in kernels}
    assert waits == barriers, waits


@pytest.mark.parametrize("target", ["cdna3", "cdna4"])
def test_barriers_wait_for_global_memory(target):
    barriers = {"select": 2, "mark_candidates": 1}
    assert len(check_kernels(partial(launch_kernels_with_barriers, barriers), target)) == 2
