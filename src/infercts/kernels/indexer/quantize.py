"""Launches the three writers."""

from typing import get_args

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    FLOAT_TYPES,
    Operands,
    ceil_div,
    power_of_two_above,
    require,
    require_count,
    require_runnable,
)
from infercts.kernels.device import warp_size
from infercts.kernels.indexer.quantize_kernel import quantize, quantize_queries, store_keys
from infercts.kernels.indexer.validate import (
    BYTES,
    check_cache,
    check_queries,
    require_head_size,
    strides_of,
)
from infercts.protocol import IndexerQueries, PageLayout
from infercts.protocol.indexer import Rotary

_WARPS = 4
# The elements of one thread. A piece that fills a store of 16 bytes takes the fewest
# instructions. Keys are few, so they are done sooner by more threads.
_MXFP4_PIECE, _FP8_PIECE, _KEY_PIECE = 32, 16, 8
# With fewer, ptxas puts some loads off until others have arrived.
_KEY_REGISTERS, _MXFP4_REGISTERS = 64, 96


def _cut_into_pieces(
    elements: int, piece: int, registers: int | None = None
) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and the launch's options."""
    threads = warp_size() * _WARPS
    options = {"THREADS": threads, "PIECE": piece, "num_warps": _WARPS}
    return (ceil_div(elements, threads * piece),), options | hopper.launch_options(registers)


def mxfp4_quantize(x: Tensor, values: Tensor, scales: Tensor) -> None:
    """x [..., D] into e2m1 pairs [..., D / 2] and e8m0 scales [..., D / 32]."""
    require(isinstance(x, Tensor) and x.dim() > 0, "x must be a tensor of at least one dimension")
    leading, operands = "".join(f"dimension {dim}, " for dim in range(x.dim() - 1)), Operands()
    operands.check("x", x, f"{leading}D", FLOAT_TYPES)
    operands.check("values", values, f"{leading}D / 2", BYTES)
    operands.check("scales", scales, f"{leading}D / 32", BYTES)
    size, widths = x.shape[-1], (values.shape[-1], scales.shape[-1])
    require(size % 32 == 0, f"x's last dimension must be a multiple of 32, not {size}")
    require(
        widths == (size // 2, size // 32),
        f"values and scales must be {size // 2} and {size // 32} wide, not {widths}",
    )
    require_runnable(x)
    if not x.numel():
        return
    grid, options = _cut_into_pieces(x.numel(), _MXFP4_PIECE)
    quantize[grid](
        x, _by_group(x, 32), x.stride(-1), values, _by_group(values, 16), values.stride(-1),
        scales, scales.stride(), tuple(scales.shape), scales.numel(), **options,
    )  # fmt: skip


def _by_group(tensor: Tensor, group: int) -> tuple[int, ...]:
    return *tensor.stride()[:-1], tensor.stride(-1) * group


def _check_rope(
    operands: Operands,
    positions: Tensor,
    cos_sin: Tensor,
    head_size: int,
    rotary: Rotary,
    fp8: bool,
) -> dict[str, int]:
    """Returns the kernels' constants for it."""
    operands.check("positions", positions, "tokens", (torch.int64,))
    operands.check("cos_sin", cos_sin, "positions, rotary", FLOAT_TYPES)
    width, in_halves = cos_sin.shape[1], rotary == "first-halves"
    require(
        width % 2 == 0 and width <= head_size,
        f"cos_sin must have an even width of at most {head_size}, not {width}",
    )
    require(rotary in get_args(Rotary), f"rotary must be one of {get_args(Rotary)}, not {rotary!r}")
    require(fp8 or rotary == "last-pairs", f"rotary={rotary!r} needs fp8, and this is MXFP4")
    require(
        not in_halves or width == power_of_two_above(width),
        f"to pair halves, the width of cos_sin must be a power of two, not {width}",
    )
    first = head_size - width if rotary == "last-pairs" else 0
    return {"ROTARY": width, "FIRST": first, "APART": width // 2 if in_halves else 1}


def indexer_q_quantize(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    weight_scale: float,
    out: IndexerQueries,
    *,
    rotary: Rotary = "last-pairs",
) -> None:
    """Rotate and quantise q [T, H, D], and scale its weights [T, H], into `out`."""
    operands = Operands()
    operands.check("q", q, "tokens, heads, head size", (torch.bfloat16,))
    operands.check("the input weights", weights, "tokens, heads", FLOAT_TYPES)
    tokens, heads, size = q.shape
    out_size = check_queries(operands, out)
    require(out_size == size, f"q has heads of {size} elements, but values holds {out_size}")
    rope = _check_rope(operands, positions, cos_sin, size, rotary, out.scales is None)
    require_runnable(q)
    if not tokens:
        return
    piece, registers = (
        (_FP8_PIECE, None) if out.scales is None else (_MXFP4_PIECE, _MXFP4_REGISTERS)
    )
    grid, options = _cut_into_pieces(q.numel(), piece, registers)
    quantize_queries[grid](
        q, *q.stride(), positions, *positions.stride(), cos_sin, *cos_sin.stride(),
        weights, *weights.stride(), float(weight_scale), out.values, *out.values.stride(),
        out.scales, *strides_of(out.scales), out.weights, *out.weights.stride(), tokens * heads,
        HEADS=heads, SIZE=size, **rope, **options,
    )  # fmt: skip


def indexer_k_store(
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm_weight: Tensor,
    eps: float,
    cache: Tensor,
    layout: PageLayout,
    slot_mapping: Tensor,
    ratio: int,
    *,
    rotary: Rotary = "last-pairs",
    norm_bias: Tensor | None = None,
) -> None:
    """Normalise, rotate and quantise the last token of each group of `ratio`, into its slot."""
    operands = Operands()
    operands.check("k", k, "tokens, head size", (torch.bfloat16,))
    operands.check("norm_weight", norm_weight, "head size", FLOAT_TYPES)
    if norm_bias is not None:
        operands.check("norm_bias", norm_bias, "head size", FLOAT_TYPES)
    operands.check("slot_mapping", slot_mapping, "tokens", (torch.int64,))
    tokens, size = k.shape
    require_head_size("k", size)
    require_count("ratio", ratio, least=1)
    rope = _check_rope(operands, positions, cos_sin, size, rotary, bool(layout.fp8))
    pages = check_cache(operands, cache, layout, size)
    require_runnable(k)
    if not tokens:
        return
    bias = norm_bias, 0 if norm_bias is None else norm_bias.stride(0)
    grid, options = _cut_into_pieces(k.numel(), _KEY_PIECE, _KEY_REGISTERS)
    store_keys[grid](
        k, *k.stride(), positions, *positions.stride(), cos_sin, *cos_sin.stride(), len(cos_sin),
        norm_weight, *norm_weight.stride(), *bias, float(eps),
        cache.view(pages.dtype), cache.stride(0), slot_mapping, *slot_mapping.stride(), tokens,
        RATIO=int(ratio), ENTRIES=pages.entries, SIZE=size, TILE=pages.tile, **rope, **options,
    )  # fmt: skip
