# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Either matrix of the experts, times the rows that chose each expert.

The weights are the left operand. A few tokens then waste little of a matrix instruction, and
unpacked weights reach it from registers.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.moe.fp4_kernel import (
    E4M3_HEADROOM,
    loaded_rows,
    scale_bytes,
    source_column,
    unpacked,
)
from infercts.kernels.pieces_kernel import split_pairs

_BAND = tl.constexpr(8)  # slots whose programs run together, and share weights in the cache
# The activations' stride and what describes a matrix. No build is specialised on them.
MATRIX_ARGUMENTS = (
    *("stride_a", "stride_w_expert", "stride_w_row", "stride_w_column", "size", "depth"),
    *("scales", "stride_scales_expert", "stride_scales_row", "stride_scales_step", "row_shift"),
    *("factors", "stride_factors", "has_factors"),
    *("bias", "stride_bias_expert", "stride_bias_row", "has_bias"),
)


@triton.jit
def _whole_vectors(count, pointer):
    """The same count, in a form that shows the compiler that it is a multiple of 16 bytes."""
    VECTOR: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    return count // VECTOR * VECTOR


@triton.jit
def _weight_rows(place, block, size, gated, UNITS: tl.constexpr, KIND: tl.constexpr):
    """For each place of the tile. Gate and up rows take turns by 8, so one lane gets both."""
    unit = block * (UNITS // 2) + place // 16 * 8 + place % 8
    if KIND == "unpacked":
        unit = source_column(unit)
    gate_or_up = tl.minimum(unit, size - 1) + place // 8 % 2 * size
    return tl.where(gated != 0, gate_or_up, tl.minimum(block * UNITS + place, size - 1))


@triton.jit
def _load_once(places, mask, WARPS: tl.constexpr):
    """A vector with fewer elements than threads would be loaded again by each lane that uses it."""
    COPIES: tl.constexpr = max(32 * WARPS // places.shape[0], 1) if places.shape[0] > 16 else 1
    copy = tl.arange(0, COPIES)[None, :]
    values = tl.load(places[:, None] + copy * 0, mask[:, None] & (copy == 0), other=0.0)
    for _ in tl.static_range(tl.standard._log2(COPIES)):
        values = split_pairs(values)[0]
    return values.reshape(places.shape[0])


@triton.jit
def _add_product(
    total, weights, weight_scales, a, stride_a_column, a_scales, is_real, step, left,
    KIND: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """`a` and `a_scales` point to each token's row."""
    STEP: tl.constexpr = DEPTH // 2 if KIND == "scaled" else DEPTH
    column = tl.arange(0, STEP)[:, None]
    mask = is_real[None, :]
    if KIND == "plain":  # `prepare` pads the others
        mask &= column < left
    tile = tl.load(a[None, :] + (step * STEP + column) * stride_a_column, mask, other=0.0)
    if KIND == "fp8":  # each 128 columns have their own scales, and reach the sum in fp32
        scales = _load_once(a_scales + step, is_real, WARPS)
        total += tl.dot(weights, tile) * weight_scales[:, None] * scales[None, :]
    elif KIND == "scaled":
        group = step * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)[None, :]
        scales = tl.load(a_scales[:, None] + group, is_real[:, None], other=0.0)
        total = tl.dot_scaled(weights, weight_scales, "e2m1", tile, scales, "e2m1", total)
    else:
        total = tl.dot(weights, tile, total)
    return total


@triton.jit
def glu(gate, up, alpha, beta, limit):
    gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    return gate / (1 + tl.exp(-alpha * gate)) * (up + beta)


@triton.jit
def _store(total, out, is_real, block, size, gated, curve, KIND: tl.constexpr):
    """Rows of `out` are padded to whole tiles."""
    UNITS: tl.constexpr = total.shape[0]
    if gated:
        by_half = total.reshape(UNITS // 16, 2, 8, total.shape[1]).permute(0, 2, 3, 1)
        gate, up = by_half.reshape(UNITS // 2, total.shape[1], 2).split()
        h = glu(gate, up, *curve)
        unit = block * (UNITS // 2) + tl.arange(0, UNITS // 2)[:, None]
        if KIND == "unpacked":
            h = tl.where(source_column(unit) < size, h, 0.0)
        tl.store(out[None, :] + unit, h.to(out.dtype.element_ty), is_real[None, :])
    else:
        column = block * UNITS + tl.arange(0, UNITS)[:, None]
        tl.store(out[None, :] + column, total.to(out.dtype.element_ty), is_real[None, :])


@triton.jit(
    do_not_specialize=[
        *MATRIX_ARGUMENTS,
        *("stride_a_column", "stride_a_scales", "pairs_per_row"),
        *("input_scale", "has_input_scale", "slots", "gated"),
    ]
)
def multiply(
    a, stride_a: tl.int64, stride_a_column: tl.int64, a_scales, stride_a_scales, pairs_per_row,
    w, stride_w_expert: tl.int64, stride_w_row: tl.int64, stride_w_column: tl.int64, size, depth,
    scales, stride_scales_expert: tl.int64, stride_scales_row: tl.int64,
    stride_scales_step: tl.int64, row_shift, factors, stride_factors: tl.int64, has_factors,
    bias, stride_bias_expert: tl.int64, stride_bias_row: tl.int64, has_bias,
    input_scale, has_input_scale,
    slot_experts, slot_pairs, slots, out, stride_out, gated, alpha, beta, limit,
    KIND: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
    UNITS: tl.constexpr, TOKENS: tl.constexpr, EXTRA: tl.constexpr, DEPTH: tl.constexpr,
    WARPS: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program multiplies UNITS rows of one expert's matrix by one slot's TOKENS + EXTRA pairs.

    `size` is that of a row of `out`, so a `gated` matrix has twice as many rows. KIND is "plain",
    "fp8", "scaled" (FP4 instructions) or "unpacked" (FP4 as bf16). ALIGNED says that the rows of
    `a` and `w` are whole vectors. It stands for Triton's own specialising, which has more builds.
    FP4 weights are packed, and their column stride is that of a step of 64 bytes.
    """
    IS_FP4: tl.constexpr = KIND == "scaled" or KIND == "unpacked"
    stored = tl.cdiv(depth, DEPTH) * 64 if IS_FP4 else depth
    if ALIGNED or KIND != "plain":
        stride_a, stride_a_column = _whole_vectors(stride_a, a), 1
    if ALIGNED:
        stride_w_expert = _whole_vectors(stride_w_expert, w)
        stride_w_column = _whole_vectors(stride_w_column, w) if IS_FP4 else 1
        stride_w_row, stored = _whole_vectors(stride_w_row, w), _whole_vectors(stored, w)
    blocks = tl.num_programs(0) // slots
    first_slot = tl.program_id(0) // (_BAND * blocks) * _BAND
    in_band, band = tl.program_id(0) % (_BAND * blocks), tl.minimum(_BAND, slots - first_slot)
    slot, block = first_slot + in_band % band, in_band // band
    follow_previous_kernel(HOPPER)
    expert = tl.load(slot_experts + slot)
    slot_pairs += slot * (TOKENS + EXTRA)
    pair = tl.load(slot_pairs + tl.arange(0, TOKENS))
    if EXTRA:
        more = tl.load(slot_pairs + TOKENS + tl.arange(0, EXTRA))
    if expert < 0:
        return

    rows = _weight_rows(tl.arange(0, UNITS), block, size, gated, UNITS, KIND)
    loaded = rows
    if KIND == "unpacked":
        loaded = _weight_rows(loaded_rows(UNITS, WARPS), block, size, gated, UNITS, KIND)
    STEP: tl.constexpr = DEPTH // 2 if IS_FP4 else DEPTH
    column = tl.arange(0, STEP)[None, :]
    w += expert * stride_w_expert + loaded[:, None] * stride_w_row
    scales += expert * stride_scales_expert + (loaded >> row_shift) * stride_scales_row
    row = (pair // pairs_per_row).to(tl.int64)
    total = tl.zeros([UNITS, TOKENS], tl.float32)
    if EXTRA:
        more_row = (more // pairs_per_row).to(tl.int64)
        more_total = tl.zeros([UNITS, EXTRA], tl.float32)

    for step in tl.range(0, tl.cdiv(stored, STEP), num_stages=STAGES):
        left = stored - step * STEP
        if KIND == "unpacked":
            words = (w + step * stride_w_column).to(tl.pointer_type(tl.uint16))
            weights = tl.load(words + tl.arange(0, 32)[None, :])
        elif KIND == "scaled":
            weights = tl.load(w + step * stride_w_column + column)
        else:
            weights = tl.load(w + (step * STEP + column) * stride_w_column, column < left, 0.0)
        weight_scales = 0
        if KIND == "fp8":
            weight_scales = tl.load(scales)
        elif KIND == "scaled":
            weight_scales = scale_bytes(
                scales, stride_scales_step, tl.arange(0, 128 // BLOCK), BLOCK
            )
            if BLOCK == 16:
                weight_scales = weight_scales.to(tl.float8e4nv, bitcast=True)
        elif KIND == "unpacked":
            weights = unpacked(weights, scales, stride_scales_step, BLOCK, WARPS, HOPPER)
        total = _add_product(
            total, weights, weight_scales, a + row * stride_a, stride_a_column,
            a_scales + row * stride_a_scales, pair >= 0, step, left, KIND, BLOCK, DEPTH, WARPS,
        )  # fmt: skip
        if EXTRA:
            more_total = _add_product(
                more_total, weights, weight_scales, a + more_row * stride_a, stride_a_column,
                a_scales + more_row * stride_a_scales, more >= 0, step, left,
                KIND, BLOCK, DEPTH, WARPS,
            )  # fmt: skip
        scales += stride_scales_step * (2 if BLOCK == 16 else 1)

    factor = tl.load(factors + expert * stride_factors, has_factors != 0, other=1.0)
    factor *= tl.load(input_scale, has_input_scale != 0, other=1.0)
    if KIND == "unpacked" and BLOCK == 16:
        factor *= 2**E4M3_HEADROOM
    bias += expert * stride_bias_expert + rows * stride_bias_row
    offset = tl.load(bias, has_bias != 0, other=0.0).to(tl.float32)[:, None]
    curve = alpha, beta, limit
    places = out + pair.to(tl.int64) * stride_out
    _store(total * factor + offset, places, pair >= 0, block, size, gated, curve, KIND)
    if EXTRA:
        places = out + more.to(tl.int64) * stride_out
        more_total = more_total * factor + offset
        _store(more_total, places, more >= 0, block, size, gated, curve, KIND)
