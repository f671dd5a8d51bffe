# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""MXFP4 quantisation: on its own, and fused behind RoPE for queries and for stored keys."""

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
def _load_pairs(rows, stride, mask, SIZE: tl.constexpr):
    """The even and the odd elements behind each of the pointers `rows`, as fp32."""
    column = tl.arange(0, SIZE).to(tl.int64)
    x = tl.load(rows[:, None] + column[None, :] * stride, mask[:, None], other=0)
    return x.to(tl.float32).reshape(rows.shape[0], SIZE // 2, 2).split()


@triton.jit
def _to_bf16(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _rotate(even, odd, table_rows, stride, mask, ROTARY: tl.constexpr):
    """Turns the last ROTARY dimensions. A table row holds the cosines, then the sines."""
    pair = tl.arange(0, even.shape[1])[None, :] - (even.shape[1] - ROTARY // 2)
    turns = mask[:, None] & (pair >= 0)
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
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = (row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    mask = token < tokens
    position = tl.load(positions + token * positions_token, mask, other=0)
    even, odd = _load_pairs(q + token * q_token + head * q_head, q_column, mask, SIZE)
    even, odd = _rotate(even, odd, table + position * table_row, table_column, mask, ROTARY)
    packed, scale = _quantize_pairs(even, odd)

    byte, group = tl.arange(0, SIZE // 2)[None, :], tl.arange(0, SIZE // 32)[None, :]
    values += token * values_token + head * values_head
    scales += token * scales_token + head * scales_head
    tl.store(values[:, None] + byte.to(tl.int64) * values_column, packed, mask[:, None])
    tl.store(scales[:, None] + group.to(tl.int64) * scales_column, scale, mask[:, None])
    weight = tl.load(weights + token * weights_token + head * weights_head, mask, other=0)
    scaled_weights += token * scaled_token + head * scaled_head
    tl.store(scaled_weights, weight.to(tl.float32) * weight_scale, mask)


@triton.jit
def store_keys(
    k, k_token, k_column, positions, positions_token, table, table_row, table_column,
    norm, norm_column, eps, cache, cache_page, slots, slots_token, tokens,
    RATIO: tl.constexpr, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    ROTARY: tl.constexpr, TOKENS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(slots + token * slots_token, token < tokens, other=-1)
    position = tl.load(positions + token * positions_token, token < tokens, other=0)
    stored = (slot >= 0) & ((position + 1) % RATIO == 0)

    even, odd = _load_pairs(k + token * k_token, k_column, token < tokens, SIZE)
    gain = tl.load(norm + tl.arange(0, SIZE).to(tl.int64) * norm_column)
    even_gain, odd_gain = gain.reshape(1, SIZE // 2, 2).split()
    inverse_rms = tl.rsqrt(tl.sum(even * even + odd * odd, 1) / SIZE + eps)[:, None]
    even, odd = _to_bf16(even * inverse_rms * even_gain), _to_bf16(odd * inverse_rms * odd_gain)
    first_of_group = table + (position + 1 - RATIO) * table_row
    even, odd = _rotate(even, odd, first_of_group, table_column, stored, ROTARY)
    packed, scale = _quantize_pairs(even, odd)

    page = (cache + slot // ENTRIES * cache_page)[:, None]
    entry = (slot % ENTRIES).to(tl.int32)[:, None]
    byte, group = tl.arange(0, SIZE // 2)[None, :], tl.arange(0, SIZE // 32)[None, :]
    tl.store(page + value_offset(entry, byte, SIZE, TILE), packed, stored[:, None])
    tl.store(page + scale_offset(entry, group, ENTRIES, SIZE, TILE), scale, stored[:, None])
