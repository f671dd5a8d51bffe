"""Attention over keys that all heads share, and the merge of two results. All is float64."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reference.attention import TANH_ERROR, attention
from reference.formats import FORMATS
from reference.rounding import FP32_STEP, FP32_TINY, after_rounding

VALUE_SIZE = 512
_E4M3_MOST, _E4M3_ROUNDOFF, _E4M3_UNDERFLOW = 448, 2.0**-4, 2.0**-10


class Answer(NamedTuple):
    """The exact results, and how far from them a kernel may be."""

    out: Tensor  # [T, H, columns]
    bound: Tensor
    lse: Tensor  # [T, H]: of the visible keys alone, and -inf where there are none
    lse_bound: Tensor


class Allowed(NamedTuple):
    """The roundings that a kernel declares, and what their bounds need to know of the cache."""

    roundings: Collection[str] = ()
    descale: float | None = None  # of a plain fp8 cache, which the keys already include
    scale_spread: float = 1.0  # a packed cache's largest scale over its smallest


def joined(answers: Sequence[Answer]) -> Answer:
    return Answer(*map(torch.cat, zip(*answers, strict=True)))


def dense(
    q: Tensor,
    keys: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    allowed: Allowed = Allowed(),  # noqa: B008
) -> Answer:
    """q [n, H, Dk] are the last n tokens of a request with these keys [L, Dk]."""
    values = keys[:, :VALUE_SIZE]
    out, bound = attention(
        *(q, keys[:, None], values[:, None], torch.bfloat16, scale, window, softcap, sinks),
        rounded_partials="16-bit-partials" in allowed.roundings,
        v_descale=allowed.descale,
    )
    behind = torch.arange(len(keys) - len(q), len(keys))[:, None, None] - torch.arange(len(keys))
    hidden = (behind < 0) | (behind >= (window or len(keys)))
    score = scale * q @ keys.T
    slack = (keys.shape[1] * FP32_STEP * abs(scale) * q.abs()) @ keys.abs().T
    if not torch.equal(rounded := keys.float().bfloat16().double(), keys):
        slack += (scale * q @ (rounded - keys).T).abs()
    if softcap is not None:
        score, slack = softcap * (score / softcap).tanh(), slack + softcap * TANH_ERROR
    lse = score.masked_fill(hidden, -torch.inf).logsumexp(-1)
    slack += 8 * FP32_STEP * (1 + score.abs() + lse.abs()[..., None])
    log_share = (score - lse[..., None]).masked_fill(hidden, -torch.inf)

    if {"fp8-queries", "fp8-weights"} & {*allowed.roundings}:
        share = 1 if sinks is None else (lse - torch.logaddexp(lse, sinks)).exp()[..., None]
        p, error = log_share.exp() * share, torch.zeros_like(out)
        if "fp8-queries" in allowed.roundings:
            moved = (abs(scale) * _query_rounding(q) @ keys.abs().T).masked_fill(hidden, 0)
            error += _moved_scores_error(p, moved, values, out)
            slack += moved
        if "fp8-weights" in allowed.roundings:
            error += _weight_rounding(p, allowed.scale_spread) @ values.abs()
        bound = bound + error * (1 + torch.finfo(torch.bfloat16).eps)
    sums = ((~hidden).sum(-1) / 8 + 32) * FP32_STEP
    lse_bound = (log_share + slack).logsumexp(-1) + sums + 8 * FP32_STEP * (1 + lse.abs())
    return Answer(out, bound, lse, lse_bound)


def sparse(
    q: Tensor,
    keys: Sequence[Tensor],
    scale: float,
    sinks: Tensor | None = None,
    allowed: Allowed = Allowed(),  # noqa: B008
) -> Answer:
    """Row t of q [T, H, Dk] sees keys[t], which is [any count, Dk]."""
    zeros = q.new_zeros(1, q.shape[1], VALUE_SIZE)
    empty = Answer(zeros, zeros, zeros[..., 0] - torch.inf, zeros[..., 0])
    return joined(
        [
            dense(row[None], seen, scale, sinks=sinks, allowed=allowed) if len(seen) else empty
            for row, seen in zip(q, keys, strict=True)
        ]
    )


def _query_rounding(q: Tensor) -> Tensor:
    """To e4m3 under a power-of-two scale. That keeps a row whose elements are e4m3 already."""
    is_kept = (FORMATS["e4m3fn"].nearest(q) == q).all(-1, keepdim=True)
    unit = (2 * q.abs().amax(-1, keepdim=True) / _E4M3_MOST).clamp(min=1)
    return (_E4M3_ROUNDOFF * q.abs() + _E4M3_UNDERFLOW * unit) * ~is_kept


def _moved_scores_error(p: Tensor, moved: Tensor, values: Tensor, out: Tensor) -> Tensor:
    """Each weight changes by e^moved - 1 of itself, and their sum falls by a bounded factor."""
    mass = p * moved.clamp(max=100).expm1()
    error = mass @ values.abs() + mass.sum(-1, True) * out.abs()
    return error * (p * moved).sum(-1, True).clamp(max=100).exp()


def _weight_rounding(p: Tensor, scale_spread: float) -> Tensor:
    """To e4m3, either as it is or times its value's scale with the largest such product at 448."""
    smallest = _E4M3_UNDERFLOW * max(1, scale_spread / _E4M3_MOST) * p.amax(-1, True)
    return torch.maximum(_E4M3_ROUNDOFF * p, torch.minimum(p, smallest))


def merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, dtype: torch.dtype) -> Answer:
    """Of results [T, H, D] over disjoint keys. A side whose lse is -inf may hold anything."""
    lse = torch.logaddexp(a_lse, b_lse)
    out, size, gap = torch.zeros_like(a), torch.zeros_like(a), (a_lse - b_lse).abs()
    for part, own in (a, a_lse), (b, b_lse):
        counts, weight = own.isfinite()[..., None], (own - lse).exp()[..., None]
        out += torch.where(counts, weight * part, 0)
        size += torch.where(counts, weight * part.abs(), 0)
        size += torch.where(counts, FP32_TINY / FP32_STEP * part.abs(), 0)  # a flushed weight
    error = 8 * FP32_STEP * (1 + gap.nan_to_num(0, 0).clamp(max=100)[..., None]) * size
    bound = after_rounding(out, error, dtype) * lse.isfinite()[..., None]
    return Answer(out, bound, lse, 8 * FP32_STEP * (1 + lse.abs().nan_to_num(0, 0)))
