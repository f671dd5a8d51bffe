"""The card's own limits, and the floor that they set for a piece of work."""

import json
from functools import cache, partial

import torch

from infercts.harness.cases.machine import has_triton
from suite.perf.timing import time_launches

_READ_BYTES, _MATRIX = 2**30, 8192
# Nominal: torch has no FP4 matmul that every supported version offers on both vendors' cards.
_FP4_TO_FP8 = 2


def _fastest(ways, repeats):
    for way in ways:
        way()
    return min(time_launches([way] * repeats).microseconds for way in ways)


@cache
def _launch_and_read():
    data = torch.randn(_READ_BYTES // 4, device="cuda")
    idle, reads = [data[:1].neg_], [data.sum]
    if has_triton():
        from suite.platform.probes import STREAMED, stream

        sums = data.new_empty(len(data) // STREAMED)
        idle.append(partial(stream[(1,)], data, sums, 0))
        reads.append(partial(stream[(len(sums),)], data, sums, STREAMED))
    return _fastest(idle, 64), _READ_BYTES / _fastest(reads, 4) / 1e6


@cache
def _teraflops(dtype):
    a, b = torch.randn(2, _MATRIX, _MATRIX, dtype=torch.bfloat16, device="cuda").to(dtype)
    multiply = partial(torch.mm, a, b.T)
    if dtype.itemsize == 1:
        one = torch.ones((), device="cuda")
        multiply = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return 2 * _MATRIX**3 / _fastest([multiply], 2) / 1e6


def unit_on(card, operands):
    """The matrix unit that multiplies such operands. With none of their own they are unpacked."""
    has_own = {"bf16": True, "fp8": card.fp8, "fp4": card.fp4_dot == "scaled"}
    return operands if has_own[operands] else "bf16"


def ceilings(card, work, folder=None):
    """The card's rates, and the floor that they set for this work, as a case's figures.

    Runs that share a folder measure each rate once between them.
    """

    def once(name, measure, *arguments):
        if folder is None:
            return measure(*arguments)
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(measure(*arguments)))
        return json.loads(path.read_text())

    (launch, read), unit = once("memory", _launch_and_read), unit_on(card, work.unit)
    rates = {"bf16": once("bf16", _teraflops, torch.bfloat16)}
    if unit != "bf16":
        rates["fp8"] = once("fp8", _teraflops, getattr(torch, f"float8_{card.fp8}"))
        rates[unit] = rates["fp8"] * (_FP4_TO_FP8 if unit == "fp4" else 1)
    busy = max(work.moved_bytes / read, work.operations / rates[unit])
    figures = {"launch_microseconds": launch, "read_terabytes_a_second": read}
    figures |= {f"{name}_teraflops": rate for name, rate in rates.items()}
    return figures | {"floor_microseconds": launch + busy / 1e6}
