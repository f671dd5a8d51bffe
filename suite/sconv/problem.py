"""A case's numbers and its right answer, which no serving condition changes."""

import torch

from infercts import SconvStream
from reference.sconv import convolution
from suite.common.drawing import Draws


class Problem:
    def __init__(self, case, seed, context):
        self.case, self.seed, self.dtype = case, seed, getattr(torch, case.dtype)
        draws, channels = Draws(seed), case.heads * case.width
        self.weight = (draws.normal(channels, case.taps) * case.gain).to(self.dtype)
        # Each request from its oldest tap on: the zeros that the oracle puts before it reach no
        # new token, unless that is really position 0.
        self.spans = [range(max(0, end - new - case.taps + 1), end) for new, end in case.requests]
        reach = (11 if case.dtype == "float16" else 60) * case.extreme
        sizes = torch.linspace(-reach, reach, channels, dtype=torch.float64).round().exp2()
        self.inputs = [(draws.normal(len(s), channels) * sizes).to(self.dtype) for s in self.spans]
        self.stream = SconvStream(
            offset=case.others[0],
            width=case.width,
            activation="silu" if case.silu else None,
            residual=case.residual,
        )
        self.columns = sum(case.others) + case.width
        self.answers = [
            convolution(x.double(), self.weight.double(), self.dtype, case.silu, case.residual)
            for x in self.inputs
        ]

    def padding_answer(self, x):
        zeros = torch.zeros(x.shape, dtype=torch.float64)
        return x.double() if self.case.residual else zeros, zeros

    def new_rows(self, per_request):
        pairs = zip(per_request, self.case.requests, strict=True)
        return [rows[len(rows) - new :] for rows, (new, _) in pairs]

    def own_columns(self, state):
        """As [pages, page size, H, width]."""
        return state.transpose(1, 2).narrow(3, self.stream.offset, self.stream.width)
