# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""The quantisers: by tiles where a block fits in one, and else by rows."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.matmul.formats_kernel import choose_scales, encode, largest, quantize_tile


@triton.jit
def _load_tile(x, stride_row, stride_column, row, first_column, rows, columns, COLUMNS):
    """In fp32. Four loads of 8 give each thread 32 neighbours, and so whole blocks."""
    column = first_column + tl.arange(0, COLUMNS // 32)[:, None] * 32 + tl.arange(0, 8)
    x, has_row, pieces = x + row[:, :, None] * stride_row, row[:, :, None] < rows, ()
    for piece in tl.static_range(0, 32, 8):
        places = x + (column + piece).to(tl.int64) * stride_column
        pieces += (tl.load(places, has_row & (column + piece < columns), other=0).to(tl.float32),)
    tile = tl.join(tl.join(pieces[0], pieces[1]), tl.join(pieces[2], pieces[3]))
    return tile.permute(0, 1, 4, 3, 2).reshape(row.shape[0], COLUMNS)


@triton.jit
def _store(matrix, stride_row, stride_column, row, first_column, tile, rows, columns):
    column = first_column + tl.arange(0, tile.shape[1])
    places = matrix + row * stride_row + column.to(tl.int64) * stride_column
    tl.store(places, tile, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["rows", "scales_row"], do_not_specialize_on_alignment=["scales"])
def quantize_blocks(
    x, x_row, x_column, values, values_row, values_column, scales, scales_row, scales_column,
    global_scale, rows, columns,
    BLOCK: tl.constexpr, IS_SQUARE: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A square block is the whole tile."""
    ELEMENT: tl.constexpr = values.dtype.element_ty
    SCALE: tl.constexpr = scales.dtype.element_ty
    PER_BYTE: tl.constexpr = 2 if tl.uint8 == ELEMENT else 1
    tiles_across = tl.cdiv(columns, COLUMNS)
    down, across = (tl.program_id(0) // tiles_across).to(tl.int64), tl.program_id(0) % tiles_across
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    follow_previous_kernel(HOPPER)
    tile = _load_tile(x, x_row, x_column, row, across * COLUMNS, rows, columns, COLUMNS)
    whole = None if global_scale is None else tl.load(global_scale)
    if IS_SQUARE:
        scale, inverse = choose_scales(tl.max(tl.abs(tile)), whole, ELEMENT, SCALE, POWER_OF_TWO)
        codes = encode(tile, inverse, ELEMENT)
        tl.store(scales + down * scales_row + across.to(tl.int64) * scales_column, scale)
    else:
        codes, scale = quantize_tile(tile, whole, BLOCK, ELEMENT, SCALE, POWER_OF_TWO)
        first, blocks = across * (COLUMNS // BLOCK), tl.cdiv(columns, BLOCK)
        _store(scales, scales_row, scales_column, row, first, scale, rows, blocks)
    first = across * (COLUMNS // PER_BYTE)
    _store(values, values_row, values_column, row, first, codes, rows, columns // PER_BYTE)


@triton.jit
def _load_run(x, stride, first, columns, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)
    return tl.load(x + column.to(tl.int64) * stride, column < columns, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["scales_row"], do_not_specialize_on_alignment=["scales"])
def quantize_rows(
    x, x_row, x_column, values, values_row, values_column, scales, scales_row, columns,
    PASS: tl.constexpr, POWER_OF_TWO: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program takes a row. One PASS may "measure" it, "encode" it, or do "both".

    Measuring alone raises the tensor's one scale to what the row needs.
    """
    ELEMENT: tl.constexpr = values.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    x, values, scales = x + row * x_row, values + row * values_row, scales + row * scales_row
    follow_previous_kernel(HOPPER)
    if PASS == "encode":
        inverse = tl.div_rn(1.0, tl.load(scales))
    else:
        amax = tl.zeros([COLUMNS], tl.float32)
        for first in range(0, columns, COLUMNS):
            amax = tl.maximum(amax, tl.abs(_load_run(x, x_column, first, columns, COLUMNS)))
        scale, inverse = choose_scales(tl.max(amax), None, ELEMENT, tl.float32, POWER_OF_TWO)
        if PASS == "measure":
            tl.atomic_max(scales, scale, sem="relaxed")
        else:
            tl.store(scales, scale)
    if PASS != "measure":
        for first in range(0, columns, COLUMNS):
            run = _load_run(x, x_column, first, columns, COLUMNS) * inverse
            codes = tl.clamp(run, -largest(ELEMENT), largest(ELEMENT)).to(ELEMENT)
            column = first + tl.arange(0, COLUMNS)
            tl.store(values + column.to(tl.int64) * values_column, codes, column < columns)
