# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Quantisation: to MXFP4 on its own, and to MXFP4 or fp8 behind RoPE for queries and keys.

A head is held as `even` and `odd`, the two members of each pair that RoPE turns. They are
neighbours if APART is 1, and otherwise lie that many columns apart.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.indexer.page_kernel import scale_offset, value_offset


@triton.jit
def nearest_code(x, inverse_scale):
    """The nearest e2m1 code, ties to even."""
    magnitude = tl.abs(x) * inverse_scale
    binade = tl.maximum((magnitude.to(tl.int32, bitcast=True) >> 23) - 127, 0)
    # In a sum with 2^(binade + 22), the last bit is worth one e2m1 step, so the adder rounds.
    rounder = ((binade + 149) << 23).to(tl.float32, bitcast=True)
    steps = (magnitude + rounder).to(tl.int32, bitcast=True) & 7
    return (steps + 2 * binade) | (x.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def _quantize_pairs(even, odd):
    """fp32 [rows, D/2] twice, to value bytes [rows, D/2] and scale bytes [rows, D/32]."""
    ROWS: tl.constexpr = even.shape[0]
    GROUPS: tl.constexpr = even.shape[1] // 16
    even, odd = even.reshape(ROWS, GROUPS, 16), odd.reshape(ROWS, GROUPS, 16)
    largest = tl.max(tl.maximum(tl.abs(even), tl.abs(odd)), 2).to(tl.int32, bitcast=True)
    # A significand above 1.5 carries into the exponent: the scale rounds up.
    scale = tl.maximum(((largest + 0x3FFFFF) >> 23) - 2, 1)
    inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)[:, :, None]
    values = nearest_code(even, inverse) | nearest_code(odd, inverse) << 4
    return values.to(tl.uint8).reshape(ROWS, GROUPS * 16), scale.to(tl.uint8)


@triton.jit
def _to_fp8(even, odd, TYPE: tl.constexpr):
    """Both under one scale for each row, and that scale."""
    amax = tl.maximum(tl.max(tl.maximum(tl.abs(even), tl.abs(odd)), 1), 1e-4)
    # The limit is 1.75 times a power of two, so a larger significand carries into the exponent.
    LIMIT_EXPONENT: tl.constexpr = 8 if TYPE.is_fp8e4nv() else 7
    exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - LIMIT_EXPONENT
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    return (even * inverse).to(TYPE), (odd * inverse).to(TYPE), scale


@triton.jit
def _even_columns(SIZE: tl.constexpr, APART: tl.constexpr):
    pair = tl.arange(0, SIZE // 2)[None, :]
    return pair // APART * (2 * APART) + pair % APART


@triton.jit
def _load_pairs(rows, stride, mask, SIZE: tl.constexpr, APART: tl.constexpr = 1):
    """The even and the odd elements behind each of the pointers `rows`, as fp32."""
    if APART == 1:
        column = tl.arange(0, SIZE).to(tl.int64)
        x = tl.load(rows[:, None] + column[None, :] * stride, mask[:, None], other=0)
        even, odd = x.to(tl.float32).reshape(rows.shape[0], SIZE // 2, 2).split()
    else:
        column = _even_columns(SIZE, APART).to(tl.int64)
        even = tl.load(rows[:, None] + column * stride, mask[:, None], other=0)
        odd = tl.load(rows[:, None] + (column + APART) * stride, mask[:, None], other=0)
    return even.to(tl.float32), odd.to(tl.float32)


@triton.jit
def _store_pairs(rows, stride, entry, even, odd, mask, APART: tl.constexpr, TILE: tl.constexpr):
    """fp8, into that entry behind each of the pointers `rows`."""
    SIZE: tl.constexpr = 2 * even.shape[1]
    stride = tl.cast(stride, tl.int64)
    if APART == 1:
        places = value_offset(entry, tl.arange(0, SIZE)[None, :], 2 * SIZE, TILE)
        tl.store(rows + places * stride, tl.interleave(even, odd), mask)
    else:
        column = _even_columns(SIZE, APART)
        tl.store(rows + value_offset(entry, column, 2 * SIZE, TILE) * stride, even, mask)
        tl.store(rows + value_offset(entry, column + APART, 2 * SIZE, TILE) * stride, odd, mask)


@triton.jit
def _to_bf16(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _rotate(even, odd, table_rows, stride, mask, ROTARY: tl.constexpr, FIRST: tl.constexpr):
    """Turns ROTARY dimensions from FIRST on. A table row holds the cosines, then the sines."""
    pair = tl.arange(0, even.shape[1])[None, :] - FIRST // 2
    turns = mask[:, None] & (pair >= 0 if FIRST else pair < ROTARY // 2)
    stride = tl.cast(stride, tl.int64)
    cosines = table_rows[:, None] + pair * stride
    cos = tl.load(cosines, turns, other=1)
    sin = tl.load(cosines + ROTARY // 2 * stride, turns, other=0)
    return _to_bf16(even * cos - odd * sin), _to_bf16(odd * cos + even * sin)


@triton.jit
def quantize(
    x, x_strides, x_stride, values, values_strides, values_stride, scales, scales_strides,
    sizes, groups, GROUPS: tl.constexpr,
):  # fmt: skip
    """`sizes` is the shape of `scales`. The strides in tuples step through that shape."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    mask, rest = group < groups, group
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        index = rest % sizes[dim] if dim else rest
        x += index * x_strides[dim]
        values += index * values_strides[dim]
        scales += index * scales_strides[dim]
        rest //= sizes[dim]
    even, odd = _load_pairs(x, x_stride, mask, 32)
    packed, scale = _quantize_pairs(even, odd)
    byte = tl.arange(0, 16).to(tl.int64)
    tl.store(values[:, None] + byte[None, :] * values_stride, packed, mask[:, None])
    tl.store(scales[:, None], scale, mask[:, None])


@triton.jit(do_not_specialize=["scales_token"])
def quantize_queries(
    q, q_token, q_head, q_column, positions, positions_token, table, table_row, table_column,
    weights, weights_token, weights_head, weight_scale,
    values, values_token, values_head, values_column,
    scales, scales_token, scales_head, scales_column,
    scaled_weights, scaled_token, scaled_head, tokens,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, FIRST: tl.constexpr,
    APART: tl.constexpr, ROWS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With fp8 `values`, `scales` is None."""
    follow_previous_kernel(HOPPER)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = (row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    mask = token < tokens
    position = tl.load(positions + token * positions_token, mask, other=0)
    even, odd = _load_pairs(q + token * q_token + head * q_head, q_column, mask, SIZE, APART)
    even, odd = _rotate(even, odd, table + position * table_row, table_column, mask, ROTARY, FIRST)

    values += token * values_token + head * values_head
    if scales is None:
        even, odd, scale = _to_fp8(even, odd, values.dtype.element_ty)
        _store_pairs(values[:, None], values_column, 0, even, odd, mask[:, None], APART, None)
        weight_scale *= scale
    else:
        packed, scale = _quantize_pairs(even, odd)
        byte, group = tl.arange(0, SIZE // 2)[None, :], tl.arange(0, SIZE // 32)[None, :]
        scales += token * scales_token + head * scales_head
        tl.store(values[:, None] + byte.to(tl.int64) * values_column, packed, mask[:, None])
        tl.store(scales[:, None] + group.to(tl.int64) * scales_column, scale, mask[:, None])
    weight = tl.load(weights + token * weights_token + head * weights_head, mask, other=0)
    scaled_weights += token * scaled_token + head * scaled_head
    tl.store(scaled_weights, weight.to(tl.float32) * weight_scale, mask)


@triton.jit
def store_keys(
    k, k_token, k_column, positions, positions_token, table, table_row, table_column,
    norm, norm_column, bias, bias_column, eps, cache, cache_page, slots, slots_token, tokens,
    RATIO: tl.constexpr, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    ROTARY: tl.constexpr, FIRST: tl.constexpr, APART: tl.constexpr, TOKENS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """With a bias the norm is LayerNorm. `cache` is uint8 for MXFP4, and else of the keys' type."""
    follow_previous_kernel(HOPPER)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(slots + token * slots_token, token < tokens, other=-1)
    position = tl.load(positions + token * positions_token, token < tokens, other=0)
    stored = (slot >= 0) & ((position + 1) % RATIO == 0)

    even, odd = _load_pairs(k + token * k_token, k_column, token < tokens, SIZE, APART)
    one_row = tl.arange(0, 1)
    even_gain, odd_gain = _load_pairs(norm + one_row, norm_column, one_row == 0, SIZE, APART)
    if bias is not None:
        even_bias, odd_bias = _load_pairs(bias + one_row, bias_column, one_row == 0, SIZE, APART)
        mean = tl.sum(even + odd, 1)[:, None] / SIZE
        even, odd = even - mean, odd - mean
    inverse_rms = tl.rsqrt(tl.sum(even * even + odd * odd, 1) / SIZE + eps)[:, None]
    even, odd = even * inverse_rms * even_gain, odd * inverse_rms * odd_gain
    if bias is not None:
        even, odd = even + even_bias, odd + odd_bias
    even, odd = _to_bf16(even), _to_bf16(odd)
    first_of_group = table + (position + 1 - RATIO) * table_row
    even, odd = _rotate(even, odd, first_of_group, table_column, stored, ROTARY, FIRST)

    page = (cache + slot // ENTRIES * cache_page)[:, None]
    entry = (slot % ENTRIES).to(tl.int32)[:, None]
    if cache.dtype.element_ty == tl.uint8:
        packed, scale = _quantize_pairs(even, odd)
        byte, group = tl.arange(0, SIZE // 2)[None, :], tl.arange(0, SIZE // 32)[None, :]
        tl.store(page + value_offset(entry, byte, SIZE, TILE), packed, stored[:, None])
        tl.store(page + scale_offset(entry, group, ENTRIES, SIZE, TILE), scale, stored[:, None])
    else:
        even, odd, scale = _to_fp8(even, odd, cache.dtype.element_ty)
        _store_pairs(page, 1, entry, even, odd, stored[:, None], APART, TILE)
        scales = (page + ENTRIES * SIZE).to(tl.pointer_type(tl.float32))
        tl.store(scales + entry, scale[:, None], stored[:, None])
