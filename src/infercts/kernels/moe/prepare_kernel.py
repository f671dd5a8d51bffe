# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Puts activations in the form in which quantised weights are multiplied by them."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.matmul.formats_kernel import quantize_tile
from infercts.kernels.moe.fp4_kernel import source_column


@triton.jit(do_not_specialize=["rows", "input_scale", "is_early"])
def prepare(
    x, stride_row, stride_column, rows, size, values, scales, input_scale, is_early,
    KIND: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Rows are padded with zeros to a multiple of 128 columns.

    With `is_early` it runs beside the kernel before it, which has waited for x. Its last program
    still waits for that kernel, so that the next one follows both.
    """
    if (is_early == 0) | (tl.program_id(0) == tl.num_programs(0) - 1):
        follow_previous_kernel(HOPPER)
    steps = tl.cdiv(size, 128)
    row = (tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    step = tl.program_id(0) % steps
    column = step * 128 + tl.arange(0, 128)[None, :]
    if KIND == "unpacked":
        column = source_column(column)
    x += row * stride_row + column.to(tl.int64) * stride_column
    tile = tl.load(x, (row < rows) & (column < size), other=0.0).to(tl.float32)
    if KIND != "unpacked":
        whole = tl.load(input_scale) if BLOCK == 16 else None
        tile, scale = quantize_tile(
            tile, whole, BLOCK, values.dtype.element_ty, scales.dtype.element_ty, False
        )
        scales += (row * steps + step) * scale.shape[1] + tl.arange(0, scale.shape[1])[None, :]
        tl.store(scales, scale, row < rows)
    values += (row * steps + step) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(values, tile, row < rows)
