"""The gated delta rule and its convolution, a request at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from infercts.protocol import Gates, SlotBatch

_CHUNK = 64


def _requests(batch: SlotBatch) -> Iterator[tuple[range, list[int], bool, int]]:
    """Of each that has tokens: its rows, its slots, whether it has a state, and `accepted`."""
    starts, count = batch.query_start_loc.tolist(), len(batch.slots)
    has_state = [True] * count if batch.has_state is None else batch.has_state.tolist()
    accepted = [1] * count if batch.accepted is None else batch.accepted.tolist()
    for n, slots in enumerate(batch.slots.tolist()):
        if rows := range(starts[n], starts[n + 1]):
            yield rows, slots, has_state[n], accepted[n]


def _unit(x: Tensor, group: int) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(group, 1)


def _token(s: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Updates s [H, Dv, Dk] in place, and returns the output."""
    s *= g.exp()[:, None, None]
    delta = beta[:, None] * (v - (s * k[:, None]).sum(-1))
    s += delta[:, :, None] * k[:, None]
    return (s * q[:, None]).sum(-1)


def _chunk(s: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The same for several tokens, which are the second dimension."""
    total, beta = g.cumsum(1)[:, :, None], beta[:, :, None]
    decay = (total - total.mT).exp().tril()
    misses = beta * (v - total.exp() * (k @ s.mT))
    lower = (beta * decay * (k @ k.mT)).tril(-1)
    delta = torch.linalg.solve_triangular(lower, misses, upper=False, unitriangular=True)
    out: Tensor = total.exp() * (q @ s.mT) + (decay * (q @ k.mT)) @ delta
    s *= total[:, -1:].exp()
    s += delta.mT @ ((total[:, -1:] - total).exp() * k)
    return out


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates,
) -> None:  # fmt: skip
    group = v.shape[1] // k.shape[1]
    g = -gates.a_log.exp() * softplus(a.float() + gates.dt_bias)
    inputs = _unit(q, group) * gates.scale, _unit(k, group), v.float(), g, b.float().sigmoid()
    for rows, slots, has_state, accepted in _requests(batch):
        source = slots[accepted - 1]
        if source == 0:
            continue
        s = state[source].to(torch.float32, copy=True)
        if not has_state:
            s.zero_()
        if batch.has_state is None:
            for row, slot in zip(rows, slots, strict=False):
                out[row] = _token(s, *(x[row] for x in inputs))
                if slot != 0:
                    state[slot] = s
        else:
            for first in rows[::_CHUNK]:
                chunk = slice(first, min(first + _CHUNK, rows.stop))
                out[chunk] = _chunk(s, *(x[chunk].transpose(0, 1) for x in inputs)).transpose(0, 1)
            state[source] = s


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, out: Tensor,
    batch: SlotBatch, activation: str | None,
) -> None:  # fmt: skip
    taps = weight.shape[1]
    for rows, (slot, *_), has_state, accepted in _requests(batch):
        if slot == 0:
            continue
        history = state[slot, :, accepted - 1 : accepted + taps - 2].T
        if not has_state:
            history = torch.zeros_like(history)
        inputs = torch.cat([history, x[rows.start : rows.stop]])
        total = (inputs.float().unfold(0, taps, 1) * weight.float()).sum(-1)
        if bias is not None:
            total += bias
        out[rows.start : rows.stop] = silu(total) if activation else total
        kept = inputs[len(rows) :] if batch.accepted is None else inputs[1:]
        state[slot, :, : len(kept)] = kept.T
