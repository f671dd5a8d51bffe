"""The gated delta rule and its convolution, with the bounds that docs/delta.md argues.

All is float64. Leading dimensions, such as requests and heads, are independent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from reference.rounding import FP32_STEP, after_rounding, unit_roundoff
from reference.sconv import after_silu

CHUNK = 128  # the longest that a kernel's chunks may be
_LEAST_DECAY = 2.0**-31  # FlashInfer adds 1e-10 to a decay before it takes the logarithm
_UNDERFLOW = 2.0**-17  # fp16's least step, for each of the terms of a sum


class Tokens(NamedTuple):
    """Each is [..., tokens, size], and the size of the last three is 1."""

    q: Tensor  # of unit length, as k is
    k: Tensor
    v: Tensor
    beta: Tensor
    gate: Tensor  # the logarithm of the decay
    gate_error: Tensor

    def part(self, first: int, count: int) -> "Tokens":
        return Tokens(*(x[..., first : first + count, :] for x in self))


class Answer(NamedTuple):
    """Before the scale and the last rounding. `states` is [..., stores, Dv, Dk]."""

    out: Tensor
    out_error: Tensor
    states: Tensor
    state_error: Tensor


def tokens_of(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor
) -> Tokens:
    """From the operation's arguments, which are [..., tokens, heads] and then a size or none."""

    def unit(x: Tensor) -> Tensor:
        x = x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return x.repeat_interleave(v.shape[-2] // x.shape[-2], -2)

    x, rate = a + dt_bias, a_log.exp()
    gate = -rate * torch.logaddexp(x, x.new_zeros(()))
    # log(1 + e^x) errs by a few steps of 1, however small it is.
    gate_error = FP32_STEP * (4 + 4 * rate + (8 + 2 * a_log.abs()) * gate.abs())
    scalars = (it[..., None] for it in (b.sigmoid(), gate, gate_error))
    return Tokens(*(it.transpose(-2, -3) for it in (unit(q), unit(k), v, *scalars)))


def _lengths(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True).sqrt()


def token_by_token(state: Tensor, tokens: Tokens, state_dtype: torch.dtype) -> Answer:
    """Decode and verify, in fp32. No step lengthens a row's error, so each row has one bound."""
    sums = (2 * state.shape[-1] + 16) * FP32_STEP
    stored = 0.0 if state_dtype == torch.float32 else unit_roundoff(state_dtype)
    length, steps = _lengths(state), []
    error = torch.zeros_like(length)
    for n in range(tokens.q.shape[-2]):
        q, k, v, beta, gate, gate_error = tokens.part(n, 1)
        decay = gate.exp()
        state = decay * state
        state = state.addcmul_(beta * (v.mT - state @ k.mT), k)
        error = decay * (error + (gate_error + sums) * length) + sums * v.mT.abs()
        error, length = error + _LEAST_DECAY * length, _lengths(state)
        steps.append((state @ q.mT, error + (sums + stored) * length, state, error))
        error = error + stored * length
    out, out_error, states, errors = zip(*steps, strict=True)
    return Answer(
        torch.cat(out, -1).mT,
        torch.cat(out_error, -1).mT,
        torch.stack(states, -3),
        torch.stack(errors, -3),
    )


def chunk_by_chunk(state: Tensor, tokens: Tokens, dtype: torch.dtype) -> Answer:
    """Prefill, whose matrix products may take operands that were rounded to bf16."""
    error, row_error = torch.zeros_like(state), torch.zeros_like(state[..., :1])
    outs, out_errors = [], []
    least = float(dtype == torch.float16)
    for first in range(0, tokens.q.shape[-2], CHUNK):
        q, k, v, beta, gate, gate_error = tokens.part(first, CHUNK)
        total, eye = gate.cumsum(-2), torch.eye(gate.shape[-2], dtype=gate.dtype)
        whole = total[..., -1:, :]
        decay, since, until = (total - total.mT).exp().tril(), total.exp(), (whole - total).exp()
        lower, scores = (beta * decay * (k @ k.mT)).tril(-1), decay * (q @ k.mT)
        inverse = torch.linalg.solve_triangular(eye + lower, eye, upper=False)
        delta = inverse @ (beta * (v - since * (k @ state.mT)))
        outs.append(since * (q @ state.mT) + scores @ delta)

        # This chunk's own roundings.
        drift = (gate_error - 2 * FP32_STEP * total).sum(-2, keepdim=True) - 16 * FP32_STEP * whole
        step = unit_roundoff(torch.bfloat16) + drift + (k.shape[-1] + CHUNK) * FP32_STEP
        q_size, k_size, state_size, delta_size = q.abs(), k.abs(), state.abs(), delta.abs()
        terms = inverse.abs() @ (beta * (v.abs() + since * (k_size @ state_size.mT)))
        coupling = inverse.abs() @ (beta * decay * (k_size @ k_size.mT)).tril(-1)
        underflow = _UNDERFLOW * (terms.amax(-2, keepdim=True) + least)
        delta_error = step * (5 * terms + coupling @ (3 * delta_size + terms)) + underflow
        out_error = scores.abs() @ delta_error + underflow
        out_error += _UNDERFLOW * state_size.amax(-1)[..., None, :]
        out_error += 2 * step * since * (q_size @ state_size.mT)
        out_error += 4 * step * (decay * (q_size @ k_size.mT)) @ delta_size
        added = (delta_error + 3 * step * delta_size).mT @ (until * k_size)
        added += (drift * whole.exp() + _LEAST_DECAY) * state_size
        added += underflow.mT * k_size.amax(-2, keepdim=True)

        # The error that it was given passes through its exact linear maps.
        if first:
            reads = inverse @ (beta * since * k)
            out_error += (since * q - scores @ reads).abs() @ error.mT
            kept = whole.exp() * torch.eye(k.shape[-1], dtype=k.dtype) - reads.mT @ (until * k)
            error = error @ kept.abs()
        row_error = whole.exp() * row_error + _lengths(added)
        error = torch.minimum(error + added, row_error)
        out_errors.append(out_error)
        state = whole.exp() * state + delta.mT @ (until * k)
    return Answer(
        torch.cat(outs, -2), torch.cat(out_errors, -2), state.unsqueeze(-3), error.unsqueeze(-3)
    )


def convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    dtype: torch.dtype,
    silu: bool,
    rounds_products: bool = False,
) -> tuple[Tensor, Tensor]:
    """The exact output and its bound. `inputs` is [..., taps - 1 + tokens, C], oldest first."""
    taps = weight.shape[1]
    count = inputs.shape[-2] - taps + 1
    out, size = bias, bias.abs()
    for tap in range(taps):
        term = inputs[..., tap : tap + count, :] * weight[:, tap]
        out, size = out + term, size + term.abs()
    error = (taps + 1) * FP32_STEP * size
    if rounds_products:
        error += unit_roundoff(dtype) * (size + taps * torch.finfo(dtype).smallest_normal)
    if silu:
        out, error = after_silu(out, error)
    return out, after_rounding(out, error, dtype)
