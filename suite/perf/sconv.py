"""The short convolution and its metadata, timed."""

import torch

from infercts import SconvBatch, SconvStream
from infercts.harness.cases.checks import assert_identical, assert_within
from reference.sconv import convolution, sequence_metadata
from suite.batching import starts_of
from suite.drawing import outside
from suite.perf.workload import Workload, assert_finite, sample
from suite.sconv.case import SconvCase

_HISTORY, _CHECKED_CHANNELS = 8, 64


class Metadata(Workload, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    operation = "sconv_seq_metadata"

    def outside(self, scope):
        return outside(scope, [])

    @property
    def work(self):
        return 8 * sum(self.lengths), 0

    def prepare(self, bench):
        starts, tokens = starts_of(self.lengths), sum(self.lengths)
        out = bench.unwritten(2, tokens, dtype=torch.int32)
        arguments = (
            starts.to(bench.device),
            len(self.lengths),
            tokens,
            *map(torch.clone, out),
            tokens,
        )

        def check(_):
            want = torch.stack(sequence_metadata(starts, tokens))
            assert_identical("seq_idx and query_start", torch.stack(arguments[3:5]).cpu(), want)

        return lambda: bench.backend.sconv_seq_metadata(*arguments), check


class Convolution(Workload, frozen=True, kw_only=True):
    requests: int
    new: int
    heads: int = 8
    width: int = 512
    taps: int = 4
    operation = "sconv"

    def _case(self, scope):
        sizes = {"heads": self.heads, "width": self.width, "taps": self.taps}
        return SconvCase(requests=((self.new, _HISTORY + self.new),), silu=False, **sizes).settled(
            scope
        )

    def outside(self, scope):
        return self._case(scope).outside(scope)

    @property
    def work(self):
        return self.requests * (3 * self.new + self.taps - 1) * self.heads * self.width * 2, 0

    def prepare(self, bench):
        case, channels = self._case(bench.scope), self.heads * self.width
        dtype, size, end = getattr(torch, case.dtype), case.page_size, _HISTORY + self.new
        table, pages = bench.shuffled_table([end] * self.requests, size)
        row = torch.arange(self.requests * self.new, device=bench.device)
        request, positions = row // self.new, row % self.new + _HISTORY
        slots = table[request, positions // size] * size + positions % size
        batch = SconvBatch(positions, table, slots, request.int(), (request * self.new).int())
        x, out = (
            bench.normal(len(row), channels, dtype=dtype),
            bench.unwritten(len(row), channels, dtype=dtype),
        )
        weight = bench.normal(channels, self.taps, dtype=dtype)
        state = bench.normal(pages, self.heads, size, self.width, dtype=dtype)
        stream = SconvStream(0, self.width, None, case.residual)

        def check(returned):
            """From the state alone, so the stores are checked too."""
            got = (returned if isinstance(returned, torch.Tensor) else out).view(
                -1, self.new, channels
            )
            assert_finite("out", got)
            some = slice(None, None, max(1, channels // _CHECKED_CHANNELS - 1))
            for n in sample(self.requests):
                inputs = state[table[n]].transpose(1, 2).reshape(-1, channels)[:end, some]
                operands = inputs.cpu().double(), weight[some].cpu().double()
                answer = convolution(*operands, dtype, silu=False, residual=case.residual)
                assert_within(
                    f"request {n}'s out", got[n, :, some].cpu(), *(x[_HISTORY:] for x in answer)
                )

        return lambda: bench.backend.sconv(x, weight, state, out, batch, stream), check
