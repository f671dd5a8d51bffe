"""The indexer's arithmetic, in float64: stored keys, queries, logits and block scores."""

from collections.abc import Iterator

import torch
from torch import Tensor

from reference.mxfp4 import GROUP, quantize
from reference.rounding import FP32_STEP

# The least and the greatest value that right fp32 arithmetic can give for each element.
Interval = tuple[Tensor, Tensor]
# A sum is exact in any order while it stays below so many of its terms' smallest unit.
_EXACT_UNITS = 2.0**22
_MOST_PRODUCTS = 2**22  # held at once


def _in_bf16(x: Interval, is_optional: bool) -> Interval:
    low, high = (end.bfloat16().double() for end in x)
    return (low.minimum(x[0]), high.maximum(x[1])) if is_optional else (low, high)


def prepared(
    x: Tensor,
    cos_sin: Tensor,
    *,
    norm: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
    rotary: str = "last-pairs",
    for_fp8: bool = False,
) -> Interval:
    """What a writer quantises: keys, which have a norm, or queries.

    Each step's result is rounded to bf16. A writer of fp8 may leave those roundings out.
    """
    before = x, x
    if norm is not None:
        normal = _rms_norm(x, norm, eps) if bias is None else _layer_norm(x, norm, bias, eps)
        before = _in_bf16(normal, for_fp8)
    return _in_bf16(_rotated(before, cos_sin, rotary), for_fp8)


def _rms_norm(k: Tensor, weight: Tensor, eps: float) -> Interval:
    exact = k * (k.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    # The root halves the sum's error; then come an approximate root and two products.
    radius = (k.shape[-1] / 2 + 6) * FP32_STEP * exact.abs()
    return exact - radius, exact + radius


def _layer_norm(k: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Interval:
    size, centred = k.shape[-1], k - k.mean(-1, keepdim=True)
    variance, squares = (x.square().mean(-1, keepdim=True) + eps for x in (centred, k))
    gain = variance.rsqrt() * weight
    # The variance may be the mean square less the squared mean, whose errors do not cancel.
    steps = (3 * size / 2 * squares / variance + 8) * centred.abs()
    steps += size * k.abs().mean(-1, keepdim=True)
    exact, radius = centred * gain + bias, FP32_STEP * (steps * gain.abs() + bias.abs())
    return exact - radius, exact + radius


def _rotated(x: Interval, cos_sin: Tensor, rotary: str) -> Interval:
    """By table rows of cosines and then sines."""
    middle, radius = (x[0] + x[1]) / 2, (x[1] - x[0]) / 2
    cos, sin = cos_sin.chunk(2, -1)
    size, width = middle.shape[-1], cos_sin.shape[-1]
    left, right = {
        "last-pairs": (slice(size - width, size, 2), slice(size - width + 1, size, 2)),
        "first-pairs": (slice(0, width, 2), slice(1, width, 2)),
        "first-halves": (slice(0, width // 2), slice(width // 2, width)),
    }[rotary]
    a, b = middle[..., left].clone(), middle[..., right].clone()
    slack = radius + 2 * FP32_STEP * middle.abs()
    a_slack, b_slack = slack[..., left], slack[..., right]
    middle[..., left], middle[..., right] = a * cos - b * sin, b * cos + a * sin
    radius[..., left] = a_slack * cos.abs() + b_slack * sin.abs()
    radius[..., right] = b_slack * cos.abs() + a_slack * sin.abs()
    return middle - radius, middle + radius


def quantized(x: Interval) -> tuple[Tensor, Tensor, Tensor]:
    """MXFP4 values and scales, and whether each vector gets those bytes throughout its interval."""
    low, high = x
    nearest = torch.zeros_like(low).clamp(low, high)
    farthest = torch.where(low.abs() > high.abs(), low, high)
    (values, scales), (far_values, far_scales) = quantize(nearest), quantize(farthest)
    return values, scales, (values == far_values).all(-1) & (scales == far_scales).all(-1)


def in_parts(q: Tensor, weights: Tensor, entries: int) -> Iterator[tuple[Tensor, Tensor]]:
    """As many rows at a time as have room for their products."""
    rows = max(1, _MOST_PRODUCTS // max(q.shape[1] * entries, 1))
    return zip(torch.split(q, rows), torch.split(weights, rows), strict=True)


def logits(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """[rows, entries], from q [rows, H, D], weights [rows, H] and k [entries, D]."""
    parts = in_parts(q, weights, len(k))
    return torch.cat([(w[:, None] @ (part @ k.T).relu_())[:, 0] for part, w in parts])


def logits_bound(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """How far fp32 arithmetic, in any order, can be from the `logits` of MXFP4 vectors."""
    heads, size = q.shape[1:]
    k_unit, bounds = _unit(k), []
    for part, w in in_parts(q, weights.abs(), len(k)):
        magnitude = part.abs() @ k.abs().T
        is_exact = magnitude <= _EXACT_UNITS * _unit(part)[..., None] * k_unit
        dot_steps = magnitude * torch.where(is_exact, 2, size)
        bounds.append((w[:, None] @ (dot_steps + (heads + 1) * (part @ k.T).relu_()))[:, 0])
    return FP32_STEP * torch.cat(bounds)


def _unit(x: Tensor) -> Tensor:
    """A power of two that divides every element of each MXFP4 vector."""
    groups = torch.unflatten(x.abs(), -1, (-1, GROUP))
    smallest = groups.where(groups > 0, torch.inf).amin((-2, -1))
    return (smallest.log2().floor() - 1).exp2()


def visible(scores: Tensor, ends: Tensor) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1]) >= ends[:, None], -torch.inf)


def block_scores(scores: Tensor, ends: Tensor, block: int) -> Tensor:
    """Each block's best visible score, and +inf for the block of a row's newest entry."""
    padding = -scores.shape[1] % block
    padded = torch.nn.functional.pad(visible(scores, ends), (0, padding), value=-torch.inf)
    best = torch.unflatten(padded, 1, (-1, block)).amax(2)
    return best.masked_fill(torch.arange(best.shape[1]) == (ends[:, None] - 1) // block, torch.inf)


def among_candidates(scores: Tensor, candidates: Tensor, block: int) -> Tensor:
    blocks = -(-scores.shape[1] // block)
    ids = candidates.long().where((candidates >= 0) & (candidates < blocks), blocks)
    is_candidate = torch.zeros(len(scores), blocks + 1, dtype=torch.bool).scatter(1, ids, True)
    return scores.masked_fill(~is_candidate[:, torch.arange(scores.shape[1]) // block], -torch.inf)
