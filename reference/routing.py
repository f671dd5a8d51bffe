"""A router's scores, as intervals, and the choices and weights that such scores can explain."""

import torch
from torch import Tensor

from reference.rounding import FP32_STEP, FP32_TINY

_GUARD = 1e-20  # that a kernel may add to a sum before it divides


def scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(1)
    if score == "sigmoid":
        return logits.sigmoid()
    return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt()


def score_range(logits: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """The least and the most that fp32 arithmetic may make of float64 logits [T, E]."""
    exact, size = scores(logits, score), logits.abs().nan_to_num(0, 0)
    if score == "softmax":
        size = size + logits.amax(1, keepdim=True).abs()
        error = (8 * (1 + size) + logits.shape[1] / 2) * FP32_STEP * exact + FP32_TINY
        return (exact - error).clamp(min=0), exact + error
    # Far above 0 the exponential no longer counts. A kernel may form 1 + e^z, or 1 + tanh(z / 2).
    power = 1 if score == "sigmoid" else 2
    exact = exact**power
    error = 8 * FP32_STEP * (1 + size * (logits < 0)) * exact + 2 * power * FP32_STEP
    return (exact - error).clamp(min=0) ** (1 / power), (exact + error) ** (1 / power)


def ranking_range(low: Tensor, high: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Of the scores with their bias. One that is NaN may rank anywhere."""
    if bias is not None:
        low, high = low + bias, high + bias
        low, high = low - FP32_STEP * low.abs(), high + FP32_STEP * high.abs()
    return low.masked_fill(low.isnan(), -torch.inf), high.masked_fill(high.isnan(), torch.inf)


def kept_groups(
    low: Tensor, high: Tensor, groups: int, kept: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """[T, groups] each: those that are surely among the `kept` best, and those that may be."""
    best = 2 if has_bias and kept < groups else 1
    low, high = (x.view(len(x), groups, -1).topk(best).values.sum(2) for x in (low, high))
    low, high = low - FP32_STEP * low.abs(), high + FP32_STEP * high.abs()
    surely_above = (low[:, None, :] > high[:, :, None]).sum(2)
    maybe_above = (high[:, None, :] >= low[:, :, None]).sum(2) - 1  # not itself
    return maybe_above < kept, surely_above < kept


def weight_range(
    low: Tensor, high: Tensor, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """From the chosen experts' scores [T, k]: the middle of each weight's range, and its radius."""
    steps = low.shape[1] + 8
    if renormalize:
        least, most = (x.sum(1, keepdim=True) - x for x in (low, high))
        low, high = low / (low + most + _GUARD), high / (high + least)
    middle, radius = (low + high) / 2 * scale, (high - low) / 2 * abs(scale)
    return middle, radius + steps * FP32_STEP * middle.abs() + FP32_TINY
