# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A step of so few tokens that an expert seldom gets two. It has two launches and sorts nothing.

Each thread takes a vector of 16 bytes, or COLUMNS weights, from each of a few rows. Activations
are not quantised. Tiles are loaded as flat lists of vectors, since Triton's versions spread a
third dimension over the threads in different ways.
"""

import triton
import triton.language as tl

from infercts.kernels.device import triton_before
from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.moe.fp4_kernel import E4M3_HEADROOM, nibbles_of, raised_scales
from infercts.kernels.moe.group_kernel import CHOICE_ARGUMENTS, WEIGHT_ARGUMENTS, local_experts
from infercts.kernels.moe.multiply_kernel import MATRIX_ARGUMENTS, glu
from infercts.kernels.pieces_kernel import split_pairs

# A lane holds runs of so many pairs in `_sums_by_fours`. A wrong guess only costs shuffles.
_RUN = tl.constexpr(2 if triton_before(3, 7) else 1)


@triton.jit
def _activations(a, mask, COLUMNS: tl.constexpr):
    """[vectors, COLUMNS]. A wider load would be spread over several threads."""
    if COLUMNS == 8:
        values = tl.load(a[:, None] + tl.arange(0, 8)[None, :], mask[:, None], other=0.0)
    else:
        first = _activations(a, mask, COLUMNS // 2)
        second = _activations(a + COLUMNS // 2, mask, COLUMNS // 2)
        values = tl.join(first, second).permute(0, 2, 1).reshape(a.shape[0], COLUMNS)
    return values


@triton.jit
def _sums_by_fours(weights, x):
    """[rows, vectors], on the matrix unit. Of four vectors, one gets their sum and the others 0.

    Four lanes hold a row of one operand and a column of the other, so the diagonal is theirs.
    """
    PAIRS: tl.constexpr = weights.shape[0] // 2
    WARPS: tl.constexpr = weights.shape[1] // 32
    left = weights.to(tl.uint16, bitcast=True).reshape(PAIRS, 2, WARPS, 8, 4, 4, 2, 4 // _RUN, _RUN)
    left = left.permute(2, 0, 1, 3, 5, 7, 4, 8, 6).reshape(WARPS, 16 * PAIRS, 128)
    right = x.to(tl.uint16, bitcast=True).reshape(WARPS, 8, 4, 4, 2, 4 // _RUN, _RUN)
    right = right.permute(0, 3, 5, 2, 6, 4, 1).reshape(WARPS, 128, 8)
    squares = tl.dot(left.to(tl.bfloat16, bitcast=True), right.to(tl.bfloat16, bitcast=True))
    is_own = tl.arange(0, 16 * PAIRS)[:, None] % 8 == tl.arange(0, 8)[None, :]
    sums = tl.sum(tl.where(is_own, squares, 0.0).reshape(WARPS, 2 * PAIRS, 8, 4, 2), 4)
    return sums.permute(1, 0, 2, 3).reshape(2 * PAIRS, 32 * WARPS)


@triton.jit
def _vectors(depth, COLUMNS: tl.constexpr):
    """Of a row. FP4 rows are packed in whole steps of four."""
    return tl.cdiv(depth, 128) * 4 if COLUMNS == 32 else depth // COLUMNS


@triton.jit
def _products(
    matrix, scaling, expert, rows, vector, a, depth, mask,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """[rows, vectors]: each vector of weights times its activations, summed and scaled."""
    w, stride_w_expert, stride_w_row, stride_w_step = matrix
    scales, stride_scales_expert, stride_scales_row, stride_scales_step, row_shift = scaling
    ROWS: tl.constexpr = rows.shape[0]
    THREADS: tl.constexpr = vector.shape[0]
    ITEMS: tl.constexpr = min(COLUMNS, 16)
    start = vector // 4 * (stride_w_step // ITEMS) + vector % 4 if COLUMNS == 32 else vector
    start += expert * (stride_w_expert // ITEMS)
    w += (start + rows[:, None] * (stride_w_row // ITEMS)).ravel()[:, None] * ITEMS
    of_rows = expert * stride_scales_expert + (rows >> row_shift)[:, None] * stride_scales_row
    each = mask[None, :].broadcast_to(ROWS, THREADS).ravel()
    if COLUMNS == 32:
        word, first = tl.arange(0, 8)[None, :], vector * (32 // BLOCK)
        words = tl.load(w.to(tl.pointer_type(tl.uint16)) + word, each[:, None])
        codes = tl.load(scales + (of_rows + first // 4 * stride_scales_step).ravel(), each)
        shift = (first[:, None] % 4 + word // (BLOCK // 4)) * 8
        raised = raised_scales(codes.reshape(ROWS, THREADS, 1) >> shift & 255, BLOCK)
        weights = nibbles_of(words.reshape(ROWS, THREADS, 8), raised, HOPPER)
        x = _activations(a + vector * COLUMNS, mask & (vector < depth // COLUMNS), COLUMNS)
        sums = _sums_by_fours(weights, x.to(tl.bfloat16)) * (2**E4M3_HEADROOM if BLOCK == 16 else 1)
    else:
        weights = tl.load(w + tl.arange(0, COLUMNS)[None, :], each[:, None])
        x = _activations(a + vector * COLUMNS, mask, COLUMNS).to(tl.float32)
        sums = tl.sum(weights.to(tl.float32).reshape(ROWS, THREADS, COLUMNS) * x, 2)
        if BLOCK:
            scales += (of_rows + vector // (BLOCK // COLUMNS) * stride_scales_step).ravel()
            sums *= tl.load(scales, each).reshape(ROWS, THREADS)
    return tl.where(mask, sums, 0.0)


@triton.jit(do_not_specialize=[*CHOICE_ARGUMENTS, *MATRIX_ARGUMENTS])
def gate_and_up(
    ids, stride_ids_token: tl.int64, stride_ids_choice: tl.int64, expert_map, stride_map, has_map,
    chosen, a, stride_a: tl.int64,
    w, stride_w_expert: tl.int64, stride_w_row: tl.int64, stride_w_column: tl.int64, size, depth,
    scales, stride_scales_expert: tl.int64, stride_scales_row: tl.int64,
    stride_scales_step: tl.int64, row_shift, factors, stride_factors: tl.int64, has_factors,
    bias, stride_bias_expert: tl.int64, stride_bias_row: tl.int64, has_bias,
    h, stride_h, alpha, beta, limit,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """A program makes ROWS / 2 elements of one pair's h."""
    first_unit, choice, token = tl.program_id(0) * (ROWS // 2), tl.program_id(1), tl.program_id(2)
    rows = first_unit + tl.arange(0, ROWS) // 2 + tl.arange(0, ROWS) % 2 * size
    matrix = w, stride_w_expert, stride_w_row, stride_w_column
    scaling = scales, stride_scales_expert, stride_scales_row, stride_scales_step, row_shift
    a += token * (stride_a // 8 * 8)
    ids += token * stride_ids_token + choice * stride_ids_choice
    follow_previous_kernel(HOPPER)
    expert = local_experts(ids, True, expert_map, stride_map, has_map)
    if expert < 0:
        return
    factor = tl.load(factors + expert * stride_factors, has_factors != 0, other=1.0)
    offset = tl.load(bias + expert * stride_bias_expert + rows * stride_bias_row, has_bias != 0, 0)
    total, vectors = tl.zeros([ROWS, THREADS], tl.float32), _vectors(depth, COLUMNS)
    for first in range(0, vectors, THREADS):
        vector = first + tl.arange(0, THREADS)
        total += _products(
            matrix, scaling, expert, rows, vector, a, depth, vector < vectors,
            BLOCK, COLUMNS, HOPPER,
        )  # fmt: skip
    gate, up = split_pairs(tl.sum(total, 1) * factor + offset.to(tl.float32))
    h += (token * chosen + choice) * stride_h + first_unit + tl.arange(0, ROWS // 2)
    tl.store(h, glu(gate, up, alpha, beta, limit).to(h.dtype.element_ty))


@triton.jit(do_not_specialize=[*CHOICE_ARGUMENTS, *MATRIX_ARGUMENTS, *WEIGHT_ARGUMENTS])
def down_and_sum(
    ids, stride_ids_token: tl.int64, stride_ids_choice: tl.int64, expert_map, stride_map, has_map,
    chosen, a, stride_a: tl.int64,
    w, stride_w_expert: tl.int64, stride_w_row: tl.int64, stride_w_column: tl.int64, size, depth,
    scales, stride_scales_expert: tl.int64, stride_scales_row: tl.int64,
    stride_scales_step: tl.int64, row_shift, factors, stride_factors: tl.int64, has_factors,
    bias, stride_bias_expert: tl.int64, stride_bias_row: tl.int64, has_bias,
    weights, stride_weights_token: tl.int64, stride_weights_choice: tl.int64,
    out, stride_out_token: tl.int64, stride_out_column: tl.int64,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """A program makes ROWS elements of a token's output. Its experts' rows count as one row."""
    token, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    matrix = w, stride_w_expert, stride_w_row, stride_w_column
    scaling = scales, stride_scales_expert, stride_scales_row, stride_scales_step, row_shift
    ids += token * stride_ids_token
    weights += token * stride_weights_token
    total, vectors = tl.zeros([ROWS, THREADS], tl.float32), _vectors(depth, COLUMNS)
    # Only h can still change, since `gate_and_up` has waited for the rest.
    for first in range(0, chosen * has_bias, THREADS):
        choice = first + tl.arange(0, THREADS)
        places = ids + choice * stride_ids_choice
        expert = local_experts(places, choice < chosen, expert_map, stride_map, has_map)
        weight = tl.load(weights + choice * stride_weights_choice, expert >= 0, other=0.0)
        offsets = (expert * stride_bias_expert + rows[:, None] * stride_bias_row).ravel()
        each = (expert >= 0)[None, :].broadcast_to(ROWS, THREADS).ravel()
        total += tl.load(bias + offsets, each, other=0.0).reshape(ROWS, THREADS) * weight
    follow_previous_kernel(HOPPER)
    for first in range(0, chosen * vectors, THREADS):
        place = first + tl.arange(0, THREADS)
        choice, vector = place // vectors, place % vectors
        places = ids + choice * stride_ids_choice
        expert = local_experts(places, choice < chosen, expert_map, stride_map, has_map)
        weight = tl.load(weights + choice * stride_weights_choice, expert >= 0, other=0.0)
        h = a + (token * chosen + choice) * (stride_a // 8 * 8)
        products = _products(
            matrix, scaling, expert, rows, vector, h, depth, expert >= 0, BLOCK, COLUMNS, HOPPER
        )
        if COLUMNS == 32:
            products *= tl.load(factors + expert * stride_factors, expert >= 0, other=0.0)
        total += products * weight
    out += token * stride_out_token + rows * stride_out_column
    tl.store(out, tl.sum(total, 1).to(out.dtype.element_ty))
