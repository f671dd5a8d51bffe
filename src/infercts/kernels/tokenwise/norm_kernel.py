# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Both norms. A program holds whole rows in registers, so it reads each element once."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.tokenwise.tile_kernel import at


@triton.jit(do_not_specialize=["rows", "heads", "is_silu", "gate_first"])
def normalize(
    x, x_strides, residual, residual_strides, gate, gate_strides, out, out_strides,
    weight, weight_strides, bias, bias_strides, rows, heads, width, eps, weight_offset,
    is_silu, gate_first,
    CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    mask = (row < rows)[:, None] & (column < width)
    z = tl.load(at(x, x_strides, token, head, column), mask, other=0.0).to(tl.float32)
    gain = tl.load(weight + column * weight_strides[0], column < width)
    if residual is not None:
        residual = at(residual, residual_strides, token, head, column)
        z += tl.load(residual, mask, other=0.0).to(tl.float32)
        tl.store(residual, z.to(x.dtype.element_ty), mask)
    if gate is not None:
        g = tl.load(at(gate, gate_strides, token, head, column), mask, other=0.0).to(tl.float32)
        factor = tl.where(is_silu != 0, g, 1.0) / (1 + tl.exp(-g))
        z *= tl.where(gate_first != 0, factor, 1.0)
    if CENTERED:
        z = tl.where(mask, z - tl.sum(z, 1, keep_dims=True) / width, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1, keep_dims=True) / width + eps)
    z *= gain.to(tl.float32) + weight_offset
    if bias is not None:
        z += tl.load(bias + column * bias_strides[0], column < width).to(tl.float32)
    if gate is not None:
        z *= tl.where(gate_first != 0, 1.0, factor)
    tl.store(at(out, out_strides, token, head, column), z.to(out.dtype.element_ty), mask)
