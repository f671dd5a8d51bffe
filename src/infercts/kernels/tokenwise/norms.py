"""Checks the arguments of the two norms, and launches them."""

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    HALF_TYPES,
    Operands,
    power_of_two_above,
    require,
    require_runnable,
)
from infercts.kernels.tokenwise.launching import finite, programs, require_choice, strided
from infercts.kernels.tokenwise.norm_kernel import normalize
from infercts.protocol.tokenwise import Gating, Norm

_MOST_WIDTH = 2**15  # a row must fit in a program's registers
_LEAST_COLUMNS, _LEAST_TILE, _ELEMENTS_A_WARP = 128, 2048, 1024


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, norm: Norm
) -> None:
    """Add x [T, D] or [T, H, D] to the residual, and write the sum's norm to out."""
    _normalize(x, residual, None, weight, out, norm, Gating())


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, out: Tensor, norm: Norm, gating: Gating
) -> None:
    """Normalise each head of x [T, H, D], and multiply it by a function of the gate."""
    require(gate is not None, "gate must be a tensor, not None")
    require_choice("the gate's function", gating.function, "silu", "sigmoid")
    _normalize(x, None, gate, weight, out, norm, gating)


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    out: Tensor,
    norm: Norm,
    gating: Gating,
) -> None:
    operands, has_heads = Operands(), getattr(x, "ndim", 0) > 2
    dims = "tokens, heads, width" if has_heads else "tokens, width"
    operands.check("x", x, dims, HALF_TYPES)
    operands.check("out", out, dims, (x.dtype,))
    for name, tensor in ("residual", residual), ("gate", gate):
        if tensor is not None:
            operands.check(name, tensor, dims, (x.dtype,))
    operands.check("weight", weight, "width", (x.dtype, torch.float32))
    if norm.bias is not None:
        operands.check("bias", norm.bias, "width", (weight.dtype,))
    eps, offset = finite("eps", norm.eps), finite("weight_offset", norm.weight_offset)
    require(eps >= 0, f"eps cannot be negative, and is {eps}")
    tokens, heads, width = len(x), x.shape[1] if has_heads else 1, len(weight)
    require(width <= _MOST_WIDTH, f"rows have {width:,} columns, and the limit is {_MOST_WIDTH:,}")
    require(
        residual is None or not x.numel() or residual.data_ptr() != out.data_ptr(),
        "out cannot be the residual: both are written",
    )
    require_runnable(x)
    columns = max(power_of_two_above(width), _LEAST_COLUMNS)
    tile = {"ROWS": max(1, _LEAST_TILE // columns), "COLUMNS": columns}
    if count := programs(tokens, heads, width, tile):
        rows = [it if it is None or has_heads else it[:, None] for it in (x, residual, gate, out)]
        normalize[(count,)](
            *strided(*rows, weight, norm.bias), tokens * heads, heads, width, eps, offset,
            int(gating.function == "silu"), int(gating.gate_first), CENTERED=bool(norm.centered),
            num_warps=min(16, max(4, columns // _ELEMENTS_A_WARP)),
            **tile, **hopper.launch_options(),
        )  # fmt: skip
