"""The short convolution and its metadata, timed."""

import torch

from infercts import SconvBatch, SconvStream
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.steps import Step
from reference.sconv import convolution
from suite.common.outputs import output_of
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.sconv.case import SconvCase
from suite.sconv.metadata import MetadataCase

_HISTORY, _CHECKED_CHANNELS = 8, 64


class TimedConvolution(Step):
    """For requests that are all alike."""

    def __init__(self, stage, case, context):
        self._case, self._backend, draws = case, context.backend, DeviceDraws(stage)
        (new, end), requests, size = case.requests[0], len(case.requests), case.page_size
        dtype, channels = getattr(torch, case.dtype), case.heads * case.width
        table, pages = draws.block_table([end] * requests, size)
        row = torch.arange(requests * new, device=stage.device)
        request, positions = row // new, row % new + _HISTORY
        slots = table[request, positions // size] * size + positions % size
        self._arguments = (
            draws.normal(len(row), channels, dtype=dtype),
            draws.normal(channels, case.taps, dtype=dtype),
            draws.normal(pages, case.heads, size, case.width, dtype=dtype),
            stage.unguarded((len(row), channels), dtype),
            SconvBatch(positions, table, slots, request.int(), (request * new).int()),
            SconvStream(0, case.width, None, case.residual),
        )

    def launch(self, _):
        return self._backend.sconv(*self._arguments)

    def check(self, returned):
        """From the state alone, so the stores are checked too."""
        case, (_, weight, state, out, batch, _) = self._case, self._arguments
        (new, end), channels = case.requests[0], len(weight)
        got = output_of(out, returned).unflatten(0, (-1, new))
        assert_finite("out", got)
        some = slice(None, None, max(1, channels // _CHECKED_CHANNELS - 1))
        for n in sample(len(got)):
            inputs = state[batch.block_table[n]].transpose(1, 2).reshape(-1, channels)[:end, some]
            operands = inputs.cpu().double(), weight[some].cpu().double()
            answer = convolution(*operands, out.dtype, silu=False, residual=case.residual)
            want, bound = (x[_HISTORY:] for x in answer)
            assert_within(f"request {n}'s out", got[n, :, some].cpu(), want, bound)


def convolution_workload(requests, new, heads=8, width=512, taps=4, **must_reach):
    sizes = {"heads": heads, "width": width, "taps": taps}
    case = SconvCase(requests=((new, _HISTORY + new),) * requests, silu=False, **sizes)
    work = Work(requests * (3 * new + taps - 1) * heads * width * 2)
    return Workload(case, work, TimedConvolution, must_reach)


def metadata_workload(*lengths, **must_reach):
    return Workload(MetadataCase(lengths=lengths), Work(8 * sum(lengths)), must_reach=must_reach)
