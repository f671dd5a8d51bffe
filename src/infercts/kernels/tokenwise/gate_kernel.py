# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The two elementwise gates: a feed-forward layer's activation, and a sigmoid before a sum."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.pieces_kernel import split_pairs
from infercts.kernels.tokenwise.tile_kernel import locate


@triton.jit
def _load(x, strides, token, column, mask):
    return tl.load(x + token[:, None] * strides[0] + column * strides[1], mask).to(tl.float32)


@triton.jit
def _store(out, strides, token, column, mask, result):
    out += token[:, None] * strides[0] + column * strides[1]
    tl.store(out, result.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["tokens"])
def activate(
    x, x_strides, out, out_strides, tokens, width, linear, cubic, beta, limit,
    ERF: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """SiLU and GELU's tanh form are both g * sigmoid(linear * g + cubic * g^3)."""
    follow_previous_kernel(HOPPER)
    token, _, column, mask = locate(tl.program_id(0), tokens, 1, width, ROWS, COLUMNS)
    if INTERLEAVED:
        _, _, paired, in_row = locate(tl.program_id(0), tokens, 1, 2 * width, ROWS, 2 * COLUMNS)
        gate, up = split_pairs(_load(x, x_strides, token, paired, in_row))
    else:
        gate = _load(x, x_strides, token, column, mask)
        up = _load(x, x_strides, token, width + column, mask)
    gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    if ERF:
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        gate /= 1 + tl.exp(-gate * (linear + cubic * gate * gate))
    _store(out, out_strides, token, column, mask, gate * (up + beta))


@triton.jit(do_not_specialize=["tokens"])
def add_gated(
    x, x_strides, gate, gate_strides, addend, addend_strides, out, out_strides, tokens, width,
    ROW_GATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    token, _, column, mask = locate(tl.program_id(0), tokens, 1, width, ROWS, COLUMNS)
    result = _load(x, x_strides, token, column, mask)
    if ROW_GATE:
        logit = tl.load(gate + token * gate_strides[0], token < tokens).to(tl.float32)
        result /= 1 + tl.exp(-logit)[:, None]
    elif gate is not None:
        result /= 1 + tl.exp(-_load(gate, gate_strides, token, column, mask))
    if addend is not None:
        result += _load(addend, addend_strides, token, column, mask)
    _store(out, out_strides, token, column, mask, result)
