# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""The quantisers: by tiles where a block fits in one, and else by rows."""

import triton
import triton.language as tl

from infercts.kernels.hopper import fetch_into_cache, follow_previous_kernel
from infercts.kernels.matmul.formats_kernel import choose_scales, encode, largest
from infercts.kernels.pieces_kernel import load_run, maximum


@triton.jit(
    do_not_specialize=["rows", "rows_ahead", "scales_row"],
    do_not_specialize_on_alignment=["scales"],
)
def quantize_blocks(
    x, x_row, x_column, values, values_row, values_column, scales, scales_row, scales_column,
    global_scale, rows, columns, rows_ahead,
    BLOCK: tl.constexpr, IS_SQUARE: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A square block is the whole tile. A thread takes pieces of the smallest block's size."""
    ELEMENT: tl.constexpr = values.dtype.element_ty
    SCALE: tl.constexpr = scales.dtype.element_ty
    PER_BYTE: tl.constexpr = 2 if tl.uint8 == ELEMENT else 1
    PIECE: tl.constexpr = 16
    LANES: tl.constexpr = COLUMNS // PIECE
    program = tl.program_id(0).to(tl.uint32)  # a signed division takes longer
    tiles_across = tl.cast(tl.cdiv(columns, COLUMNS), tl.uint32)
    down, across = (program // tiles_across).to(tl.int64), (program % tiles_across).to(tl.int32)
    piece = tl.arange(0, ROWS * LANES)[:, None]
    row, first = down * ROWS + piece // LANES, across * COLUMNS + piece % LANES * PIECE
    end = tl.where(row < rows, columns, 0)
    follow_previous_kernel(HOPPER)
    tile = load_run(x + row * x_row, x_column, first, PIECE, end, 0)
    later = down * ROWS + rows_ahead
    # FP4 takes so long to encode that memory would stand idle.
    if HOPPER and PER_BYTE == 2 and later + ROWS <= rows:
        run = tl.arange(0, ROWS * LANES // 2)[:, None] * 2 * PIECE
        column = tl.minimum(across * COLUMNS + run % COLUMNS, columns - 1).to(tl.int64)
        fetch_into_cache(x + (later + run // COLUMNS) * x_row + column * x_column, HOPPER)
    whole = None if global_scale is None else tl.load(global_scale)
    amax = maximum(tl.abs(tile), tile.numel if IS_SQUARE else BLOCK)
    scale, inverse = choose_scales(amax, whole, ELEMENT, SCALE, POWER_OF_TWO)
    byte = first // PER_BYTE + tl.arange(0, PIECE // PER_BYTE)
    values += row * values_row + byte.to(tl.int64) * values_column
    tl.store(values, encode(tile, inverse, ELEMENT), byte < end // PER_BYTE)
    scales += (down if IS_SQUARE else row) * scales_row
    leads = (piece == 0 if IS_SQUARE else first % BLOCK == 0) & (first < end)
    tl.store(scales + (first // BLOCK).to(tl.int64) * scales_column, scale, leads)


@triton.jit
def _load_columns(x, stride, first, columns, COLUMNS: tl.constexpr):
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
            amax = tl.maximum(amax, tl.abs(_load_columns(x, x_column, first, columns, COLUMNS)))
        scale, inverse = choose_scales(tl.max(amax), None, ELEMENT, tl.float32, POWER_OF_TWO)
        if PASS == "measure":
            tl.atomic_max(scales, scale, sem="relaxed")
        else:
            tl.store(scales, scale)
    if PASS != "measure":
        for first in range(0, columns, COLUMNS):
            run = _load_columns(x, x_column, first, columns, COLUMNS) * inverse
            codes = tl.clamp(run, -largest(ELEMENT), largest(ELEMENT)).to(ELEMENT)
            column = first + tl.arange(0, COLUMNS)
            tl.store(values + column.to(tl.int64) * values_column, codes, column < columns)
