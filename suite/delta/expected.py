"""What one call must leave in `out` and in the state, from any arguments on the host."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from infercts import SlotBatch
from infercts.harness.cases.checks import assert_identical, assert_within
from reference import delta
from reference.rounding import FP32_STEP, after_rounding

MEMORY_BOUND = 2.0**-10  # of a value's least step; all that it allows is fp32's error


@dataclass
class Expected:
    batch: SlotBatch
    pool: Tensor  # bit for bit, apart from the slots in `stored`
    # Each item holds places, the exact values there, and their bounds.
    out: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    stored: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def check(self, out, state):
        """Raises Mismatch, or returns the largest fraction of a bound that was used."""
        used = [_within("out", out, self.out, self._locate_row)]
        used.append(_within("stored state", state, self.stored, self._locate_slot))
        for slots, _, _ in self.stored:
            state = state.index_copy(0, slots, self.pool[slots])
        assert_identical("state", state, self.pool, lambda index: self._locate_slot(index[0]))
        return max(used)

    def _locate_row(self, row):
        request = int((self.batch.query_start_loc[1:] <= row).sum())
        start, end = self.batch.query_start_loc[request : request + 2].tolist()
        return f"row {row}: token {row - start} of {end - start} in the batch's request {request}"

    def _locate_slot(self, slot):
        if not slot:
            return "slot 0, which marks padding"
        owners = (self.batch.slots == slot).nonzero().tolist()
        return f"slot {slot}, " + (f"which is slots{owners[0]}" if owners else "of no request")


def _within(name, got, parts, locate):
    if not parts:
        return 0.0
    places, want, bound = map(torch.cat, zip(*parts, strict=True))
    return assert_within(name, got[places], want, bound, lambda at: locate(int(places[at[0]])))


def _equal_requests(batch, source):
    """The real requests of each length together, and their rows as [requests, length]."""
    by_length = defaultdict(list)
    spans = zip(pairwise(batch.query_start_loc.tolist()), source.tolist(), strict=True)
    for request, ((start, end), slot) in enumerate(spans):
        if slot and start < end:
            by_length[end - start].append(request)
    for length, requests in by_length.items():
        yield requests, batch.query_start_loc[requests].long()[:, None] + torch.arange(length)


def _last_kept(batch):
    return (torch.ones(len(batch.slots)) if batch.accepted is None else batch.accepted).long() - 1


def _or_zeros(states, batch, requests):
    if batch.has_state is not None:
        states[~batch.has_state[requests]] = 0
    return states


def expected_of_rule(q, k, v, a, b, state, batch, gates, memory_step=None):
    """`memory_step` is the values' least step, if the inputs have the memory pattern."""
    expected, slots = Expected(batch, state), batch.slots.long()
    source = slots.gather(1, _last_kept(batch)[:, None])[:, 0]
    for requests, rows in _equal_requests(batch, source):
        inputs = (x[rows].double() for x in (q, k, v, a, b))
        tokens = delta.tokens_of(*inputs, gates.a_log.double(), gates.dt_bias.double())
        first = _or_zeros(state[source[requests]], batch, requests).double()
        if batch.has_state is None:
            answer = delta.token_by_token(first, tokens, state.dtype)
        else:
            answer = delta.chunk_by_chunk(first, tokens, q.dtype)
        if memory_step:
            errors = answer.out_error, answer.state_error
            out_error, error = (torch.full_like(x, MEMORY_BOUND * memory_step) for x in errors)
            answer = answer._replace(out_error=out_error, state_error=error)
        out, out_error, states, error = (x.transpose(1, 2).flatten(0, 1) for x in answer)
        out, out_error = (
            out * gates.scale,
            (out_error + 2 * FP32_STEP * out.abs()) * abs(gates.scale),
        )
        expected.out.append((rows.flatten(), out, after_rounding(out, out_error, q.dtype)))
        targets = slots[requests, : answer.states.shape[2]].flatten()
        if not (is_kept := targets > 0).all():
            targets, states, error = targets[is_kept], states[is_kept], error[is_kept]
        expected.stored.append((targets, states, after_rounding(states, error, state.dtype)))
    return expected


def expected_of_convolution(x, weight, bias, state, batch, activation, rounds_products=False):
    expected, slots, taps = (
        Expected(batch, state.clone()),
        batch.slots[:, 0].long(),
        weight.shape[1],
    )
    bias = torch.zeros(len(weight)) if bias is None else bias
    for requests, rows in _equal_requests(batch, slots):
        own = slots[requests]
        columns = _last_kept(batch)[requests, None] + torch.arange(taps - 1)
        inputs = torch.cat(
            [_or_zeros(state.mT[own[:, None], columns], batch, requests), x[rows]], 1
        )
        operands = inputs.double(), weight.double(), bias.double()
        answer = delta.convolution(*operands, x.dtype, bool(activation), rounds_products)
        expected.out.append((rows.flatten(), *(it.flatten(0, 1) for it in answer)))
        left = inputs[:, 1 - taps :] if batch.accepted is None else inputs[:, 1:]
        expected.pool[own, :, : left.shape[1]] = left.mT
    return expected
