"""The card's own limits, and the floor that they set for a piece of work."""

from functools import cache, partial
from typing import NamedTuple

import torch

from infercts.harness.cases.machine import has_triton
from suite.perf.timing import time_launches

_READ_BYTES, _MATRIX = 2**30, 8192


class Ceilings(NamedTuple):
    launch_microseconds: float
    read_terabytes_a_second: float
    bf16_teraflops: float

    def floor(self, moved_bytes, operations):
        """Microseconds."""
        busy = max(moved_bytes / self.read_terabytes_a_second, operations / self.bf16_teraflops)
        return self.launch_microseconds + busy / 1e6


def _fastest(ways, repeats):
    for way in ways:
        way()
    return min(time_launches([way] * repeats).microseconds for way in ways)


@cache
def ceilings():
    data = torch.randn(_READ_BYTES // 4, device="cuda")
    idle, reads = [data[:1].neg_], [data.sum]
    if has_triton():
        from suite.platform.probes import STREAMED, stream

        sums = data.new_empty(len(data) // STREAMED)
        idle.append(partial(stream[(1,)], data, sums, 0))
        reads.append(partial(stream[(len(sums),)], data, sums, STREAMED))
    a, b = torch.randn(2, _MATRIX, _MATRIX, dtype=torch.bfloat16, device="cuda")
    return Ceilings(
        _fastest(idle, 64),
        _READ_BYTES / _fastest(reads, 4) / 1e6,
        2 * _MATRIX**3 / _fastest([partial(torch.mm, a, b.T)], 2) / 1e6,
    )
