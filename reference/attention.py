"""Causal attention for one request, with no pages, tiles or segments."""

import torch
from torch import Tensor

from reference.rounding import FP32_STEP, FP32_TINY, after_rounding, unit_roundoff

TANH_ERROR = 2.0**-16
# Of an fp8 weight: half a step, and half the smallest step if the largest weight is scaled to 256.
_FP8_ROUNDOFF, _FP8_UNDERFLOW = 2.0**-4, 2.0**-18
# Hopper's fp8 instruction truncates 32 products, its accumulator and their sum to 13 bits.
_SHORT_STEP = 34 / 32 * 2.0**-13  # for each product, relative to the largest partial sum
_SHORT_KEYS = 256  # after which such a sum must move to fp32


class _Values:
    """What a bound needs of v under the weights p. Each takes a pass over a long context."""

    def __init__(self, v: Tensor, p: Tensor) -> None:
        self.sizes = v.abs()
        self.mean, self.mean_size = p @ v, p @ self.sizes
        self.spread = (p @ v**2 - self.mean**2).clamp(min=0).sqrt()

    def distance(self, mass: Tensor) -> Tensor:
        """Bounds the sum of mass * |v - mean| by the triangle inequality."""
        return mass @ self.sizes + mass.sum(-1, True) * self.mean.abs()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    *,
    chunk: int | None = None,
    rounded_partials: bool = False,
    fp8_weights: bool = False,
    short_accumulator: bool = False,
    v_descale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The exact output [n, Hq, Dv], and how far from it a kernel that works in `dtype` may be.

    All is float64: q [n, Hq, Dk] are the last n of the L tokens of k [L, Hkv, Dk] and
    v [L, Hkv, Dv], and sinks is [Hq]. With `rounded_partials`, the kernel may keep partial outputs
    in `dtype`. The next two options admit what an fp8 matrix unit does to the weights and to sums.
    `v_descale` is the factor that v already includes, if it was stored in fp8.
    """
    group = q.shape[1] // k.shape[1]
    position = torch.arange(len(k) - len(q), len(k))[:, None, None]
    visible = torch.arange(len(k)) <= position
    if window is not None:
        visible &= torch.arange(len(k)) > position - window
    if chunk is not None:
        visible &= torch.arange(len(k)) // chunk == position // chunk
    if sinks is None:
        sinks = torch.full((q.shape[1],), -torch.inf, dtype=torch.float64)
    outs, bounds = [], []
    for kv_head in range(k.shape[1]):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        head_q, head_k, head_v, sink = q[:, heads], k[:, kv_head], v[:, kv_head], sinks[heads]
        score = scale * head_q @ head_k.T
        slack = abs(scale) * _product_error(head_q, head_k, dtype, short_accumulator)
        if softcap is not None:
            steepest = torch.cosh((score.abs() - slack).clamp(min=0) / softcap) ** -2
            score = softcap * torch.tanh(score / softcap)
            slack = slack * steepest + softcap * TANH_ERROR
        score = score.masked_fill(~visible, -torch.inf)
        log_total = torch.logaddexp(score.logsumexp(-1), sink)[..., None]
        p = (score - log_total).exp()
        values = _Values(head_v, p)
        out = values.mean

        # Scaling, subtracting the maximum and exp itself each round in fp32.
        slack += 8 * FP32_STEP * (1 + score.abs() + log_total.abs())
        error = _output_error(p, slack.masked_fill(~visible, 0), values, dtype, fp8_weights)
        if not head_q.any() and sink.isinf().all():
            error = torch.where(_is_power_of_two(visible.sum(-1, True)), 0, error)
        error += (visible.sum(-1, True) / 8 + 32) * FP32_STEP * values.mean_size
        if short_accumulator:
            summed = (visible.sum(-1, True) + 64).clamp(max=_SHORT_KEYS)  # two ragged instructions
            error += summed * _SHORT_STEP * (values.mean_size + error)
        if (rounding := _dequantisation_error(head_v, dtype)) is not None:
            error += p @ rounding.abs()
        if rounded_partials:
            error += _partials_error(values, error, dtype, v_descale)
        outs.append(out)
        bounds.append(after_rounding(out, error, dtype))
    return torch.cat(outs, 1), torch.cat(bounds, 1)


def _product_error(q: Tensor, k: Tensor, dtype: torch.dtype, short_accumulator: bool) -> Tensor:
    sizes = q.abs() @ k.abs().T
    error = k.shape[-1] * FP32_STEP * sizes
    if short_accumulator:  # no partial sum exceeds that of all products of one sign
        error += k.shape[-1] * _SHORT_STEP * (sizes + (q @ k.T).abs()) / 2
    q_rounding, k_rounding = (_dequantisation_error(x, dtype) for x in (q, k))
    for left, right in (q, k_rounding), (q_rounding, k), (q_rounding, k_rounding):
        if left is not None and right is not None:
            error += (left @ right.T).abs()
    return error


def _dequantisation_error(x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A kernel may round stored * descale to the operand type. None where that is exact."""
    rounded = x.float().to(dtype).double()
    return None if torch.equal(rounded, x) else rounded - x


def _output_error(
    p: Tensor, slack: Tensor, values: _Values, dtype: torch.dtype, fp8_weights: bool
) -> Tensor:
    """From scores that are off by `slack`, and from rounding p to the operand type.

    Relative errors r move the output by the sum of p * r * |v - out| at most. That is bounded by
    the triangle inequality and by Cauchy-Schwarz.
    """
    relative = slack.expm1()
    mass = p * relative
    by_spread = (mass * relative).sum(-1, True).sqrt() * values.spread
    from_scores = torch.minimum(values.distance(mass), by_spread) * (p * slack).sum(-1, True).exp()

    # The denominator may sum the weights before or after they are rounded.
    roundoff, total = _FP8_ROUNDOFF if fp8_weights else unit_roundoff(dtype), p.sum(-1, True)
    distance = torch.minimum(
        values.mean_size + total * values.mean.abs(), total.sqrt() * values.spread
    )
    from_rounding = roundoff * torch.maximum(values.mean_size, distance)
    if fp8_weights:
        largest = (p.log() + slack).amax(-1, True).exp()
        lost = p.minimum((_FP8_UNDERFLOW * largest).clamp(min=FP32_TINY))
    else:
        lost = p.clamp(max=max(roundoff * torch.finfo(dtype).smallest_normal, FP32_TINY))
    return from_scores + from_rounding * (1 + 2 * roundoff) + values.distance(lost)


def _partials_error(
    values: _Values, error: Tensor, dtype: torch.dtype, v_descale: float | None
) -> Tensor:
    """From rounding each split's output, and from rounding their merge before it is descaled.

    The merge weighs split s by its share w of the probability, and w * |its output| is at most the
    sum of p * |v| over its keys. So the term is the same for any number of splits.
    """
    roundoff = unit_roundoff(dtype)
    underflow = roundoff * torch.finfo(dtype).smallest_normal * max(v_descale or 1, 1)
    of_splits = roundoff * (values.mean_size + error) + underflow
    if v_descale is None:
        return of_splits
    return of_splits + roundoff * (values.mean.abs() + error + of_splits) + underflow


def _is_power_of_two(count: Tensor) -> Tensor:
    """With equal scores, every weight is then exact, normalised or not."""
    return count & (count - 1) == 0
