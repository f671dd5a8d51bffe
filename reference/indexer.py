"""The indexer's arithmetic, in float64: stored keys, queries, logits and block scores."""

import torch
from torch import Tensor

from reference.mxfp4 import GROUP, quantize
from reference.rounding import FP32_STEP

# The least and the greatest value that right fp32 arithmetic can give for each element.
Interval = tuple[Tensor, Tensor]
# A sum is exact in any order while it stays below so many of its terms' smallest unit.
_EXACT_UNITS = 2.0**22
_MOST_PRODUCTS = 2**22  # held at once


def _in_bf16(middle: Tensor, radius: Tensor) -> Interval:
    return (middle - radius).bfloat16().double(), (middle + radius).bfloat16().double()


def normalized(k: Tensor, weight: Tensor, eps: float) -> Interval:
    exact = k * (k.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    # The root halves the sum's error; then come an approximate root and two products.
    return _in_bf16(exact, (k.shape[-1] / 2 + 6) * FP32_STEP * exact.abs())


def rotated(x: Interval, cos_sin: Tensor) -> Interval:
    """Adjacent pairs of the last dimensions, by table rows of cosines and then sines."""
    middle, radius = (x[0] + x[1]) / 2, (x[1] - x[0]) / 2
    cos, sin = cos_sin.chunk(2, -1)
    first = middle.shape[-1] - cos_sin.shape[-1]
    a, b = middle[..., first::2].clone(), middle[..., first + 1 :: 2].clone()
    slack = radius + 2 * FP32_STEP * middle.abs()
    a_slack, b_slack = slack[..., first::2], slack[..., first + 1 :: 2]
    middle[..., first::2], middle[..., first + 1 :: 2] = a * cos - b * sin, b * cos + a * sin
    radius[..., first::2] = a_slack * cos.abs() + b_slack * sin.abs()
    radius[..., first + 1 :: 2] = b_slack * cos.abs() + a_slack * sin.abs()
    return _in_bf16(middle, radius)


def quantized(x: Interval) -> tuple[Tensor, Tensor, Tensor]:
    """Values, scales, and whether each vector gets those same bytes throughout its interval."""
    low, high = x
    nearest = torch.zeros_like(low).clamp(low, high)
    farthest = torch.where(low.abs() > high.abs(), low, high)
    (values, scales), (far_values, far_scales) = quantize(nearest), quantize(farthest)
    return values, scales, (values == far_values).all(-1) & (scales == far_scales).all(-1)


def logits(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """[rows, entries], from q [rows, H, D], weights [rows, H] and k [entries, D]."""
    rows = max(1, _MOST_PRODUCTS // max(q.shape[1] * len(k), 1))
    parts = zip(torch.split(q, rows), torch.split(weights, rows), strict=True)
    return torch.cat([(w[:, None] @ (part @ k.T).relu_())[:, 0] for part, w in parts])


def logits_bound(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """How far fp32 arithmetic, in any order, can be from `logits`."""
    heads, size = q.shape[1:]
    rows, k_unit = max(1, _MOST_PRODUCTS // max(heads * len(k), 1)), _unit(k)
    bounds = []
    for part, w in zip(torch.split(q, rows), torch.split(weights.abs(), rows), strict=True):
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
