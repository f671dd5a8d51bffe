# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
"""One kernel for every format: a tile of one operand times the transpose of a tile of the other.

An operand's SCALING says where its scales go: "none"; "end", on the finished sum; "group" or
"block", on each step's sum; or "mx" or "nv", on the elements.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel, prefetch_rows
from infercts.kernels.matmul.formats_kernel import unpack

_BAND = tl.constexpr(16)


@triton.jit
def _load_run(matrix, row, rows, step, ITEMS):
    """The ITEMS stored items that each row has for one step."""
    start, stride_row, stride_column, width = matrix
    column = step * ITEMS + tl.arange(0, ITEMS)
    places = start + row.to(tl.int64) * stride_row + column.to(tl.int64) * stride_column
    return tl.load(places, (row < rows) & (column < width), other=0.0)


@triton.jit
def _load_step(operand, tiles, first, step, SCALING, ROWS, STEP):
    """One step's values from row `first` on, and the scales that they need at once."""
    values, scales, rows = operand
    ITEMS: tl.constexpr = STEP // 2 if values[0].dtype.element_ty == tl.uint8 else STEP
    row = first + tl.arange(0, ROWS)[:, None]
    if tiles is None:
        tile = _load_run(values, row, rows, step, ITEMS)
    else:
        tile = tiles.load([first, step * ITEMS])
    factors = 1.0
    if SCALING == "mx" or SCALING == "nv":
        factors = _load_run(scales, row, rows, step, STEP // (32 if SCALING == "mx" else 16))
    elif SCALING == "group" or SCALING == "block":
        # Beyond the matrix the values are 0, so any scale will do. That spares the loop a mask.
        start, stride_row, stride_column, width = scales
        down = (
            tl.minimum(row, rows - 1) if SCALING == "group" else tl.minimum(first, rows - 1) // 128
        )
        across = tl.minimum(step // (128 // STEP), width - 1)
        factors = tl.load(
            start + down.to(tl.int64) * stride_row + across.to(tl.int64) * stride_column
        )
    return tile, factors


@triton.jit
def _widened(values, scales, other, SCALING, OTHER):
    """In a 16-bit type that holds it exactly, unless both operands are plain fp8."""
    if SCALING == "mx":
        values = unpack(values, scales, tl.bfloat16)
    elif SCALING == "nv":
        values = unpack(values, scales, other.dtype if OTHER == "none" else tl.float16)
    elif SCALING != "none" and OTHER == "none":
        values = values.to(tl.float16).to(other.dtype)
    return values


@triton.jit
def _in_two_bf16(half):
    high = half.to(tl.bfloat16)
    return high, (half.to(tl.float32) - high).to(tl.bfloat16)


@triton.jit
def _add_step(total, left, left_scales, right, right_scales, LEFT, RIGHT, NATIVE):
    if NATIVE:
        KIND: tl.constexpr = "e2m1" if left.dtype == tl.uint8 else "e4m3"
        total = tl.dot_scaled(left, left_scales, KIND, right.trans(), right_scales, KIND, total)
    else:
        x = _widened(left, left_scales, right, LEFT, RIGHT)
        y = _widened(right, right_scales, left, RIGHT, LEFT).trans()
        if (LEFT == "group" or LEFT == "block") or (RIGHT == "group" or RIGHT == "block"):
            across = right_scales.trans() if RIGHT == "group" else right_scales
            total += tl.dot(x, y) * (left_scales * across)
        elif x.dtype == y.dtype:
            # Hopper's fp8 instruction keeps 14 bits, so each step's sum must move to fp32.
            total = tl.dot(x, y, total, max_num_imprecise_acc=x.shape[-1] * x.dtype.is_fp8())
        elif x.dtype == tl.float16:  # beside MX weights, whose range needs bf16
            high, low = _in_two_bf16(x)
            total = tl.dot(low, y, tl.dot(high, y, total))
        else:
            high, low = _in_two_bf16(y)
            total = tl.dot(x, low, tl.dot(x, high, total))
    return total


@triton.jit
def _scaled_at_end(total, operand, whole, row, SCALING):
    _, scales, rows = operand
    if SCALING == "end":
        total *= tl.load(scales[0] + row * scales[1], row < rows, other=0.0)
    elif SCALING == "nv":
        total *= tl.load(whole)
    return total


@triton.jit
def _sum_tile(
    left, left_tiles, right, right_tiles, first_row, first_column, depth,
    LEFT, RIGHT, NATIVE, ROWS, COLUMNS, STEP, SLICES, STAGES,
):  # fmt: skip
    """In each turn, SLICES steps go to as many warps."""
    total = tl.zeros((ROWS, COLUMNS) if SLICES == 1 else (SLICES, ROWS, COLUMNS), tl.float32)
    for turn in tl.range(0, tl.cdiv(depth, SLICES * STEP), num_stages=STAGES):
        step = tl.cast(turn, tl.int32)
        if SLICES > 1:
            step = step * SLICES + tl.arange(0, SLICES)[:, None, None]
        y, y_scales = _load_step(right, right_tiles, first_column, step, RIGHT, COLUMNS, STEP)
        x, x_scales = _load_step(left, left_tiles, first_row, step, LEFT, ROWS, STEP)
        total = _add_step(total, x, x_scales, y, y_scales, LEFT, RIGHT, NATIVE)
    return total if SLICES == 1 else tl.sum(total, 0)


def multiply(
    a, a_batch, a_row, a_column, a_width, a_scales, a_scales_row, a_scales_column, a_blocks,
    a_whole, w, w_batch, w_row, w_column, w_width, w_scales, w_scales_row, w_scales_column,
    w_blocks, w_whole, left_tiles, right_tiles,
    out, out_batch, out_row, out_column, bias, bias_step, has_bias, m, n, k,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, SWAPPED: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, SLICES: tl.constexpr,
    STAGES: tl.constexpr, PREFETCH: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """The left operand is a, or if SWAPPED the weights, which suits an a of few rows."""
    batch = tl.program_id(1).to(tl.int64)
    a_values = a + batch * a_batch, a_row, a_column, a_width
    w_values = w + batch * w_batch, w_row, w_column, w_width
    inputs = a_values, (a_scales, a_scales_row, a_scales_column, a_blocks), m
    weights = w_values, (w_scales, w_scales_row, w_scales_column, w_blocks), n
    if SWAPPED:
        left, right = weights, inputs
    else:
        left, right = inputs, weights

    # The tiles of a band run together, and share their operands in L2.
    down, across = tl.cdiv(left[2], ROWS), tl.cdiv(right[2], COLUMNS)
    band, place = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(down - band, _BAND)
    first_row, first_column = (band + place % height) * ROWS, place // height * COLUMNS
    if HOPPER and PREFETCH:
        prefetch_rows(
            w_values,
            first_row if SWAPPED else first_column,
            n,
            ROWS if SWAPPED else COLUMNS,
            PREFETCH,
        )
    follow_previous_kernel(HOPPER)
    total = _sum_tile(
        left, left_tiles, right, right_tiles, first_row, first_column, k,
        LEFT, RIGHT, NATIVE, ROWS, COLUMNS, STEP, SLICES, STAGES,
    )  # fmt: skip

    row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (first_column + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    token, output = (column, row) if SWAPPED else (row, column)
    total = _scaled_at_end(total, inputs, a_whole, token, RIGHT if SWAPPED else LEFT)
    total = _scaled_at_end(total, weights, w_whole, output, LEFT if SWAPPED else RIGHT)
    if has_bias:
        total += tl.load(bias + output * bias_step, output < n, other=0)
    places = out + batch * out_batch + token * out_row + output * out_column
    tl.store(places, total, (token < m) & (output < n))


_UNALIGNED = {"do_not_specialize_on_alignment": ["a_scales", "w_scales", "bias"]}
_ANY = ["m", "has_bias", "a_scales_row", "w_scales_row", "a_blocks", "w_blocks"]
multiply_tiles = triton.jit(multiply, do_not_specialize=_ANY, **_UNALIGNED)
# A few rows of output need no wide stores, so one build serves every N.
multiply_few_rows = triton.jit(multiply, do_not_specialize=[*_ANY, "n", "out_row"], **_UNALIGNED)
