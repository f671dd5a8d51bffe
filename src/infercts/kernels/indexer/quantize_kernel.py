# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Quantisation: to MXFP4 on its own, and to MXFP4 or fp8 behind RoPE for queries and keys.

Each thread takes a PIECE of one vector. Spare threads load the last vector, and store nothing.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import fetch_into_cache, follow_previous_kernel, pack_pairs
from infercts.kernels.indexer.page_kernel import scale_offset, value_offset
from infercts.kernels.indexer.pairs_kernel import load_piece, store_piece
from infercts.kernels.matmul.formats_kernel import choose_scales, encode, power_above
from infercts.kernels.pieces_kernel import load_run, locate_threads, maximum, split_pairs, total


@triton.jit
def _to_mxfp4(x, VIA_BF16: tl.constexpr, HOPPER: tl.constexpr):
    """Value bytes, and the scale byte of the group that a piece lies in.

    With VIA_BF16, x is rounded to that type first.
    """
    amax = maximum(tl.abs(x), 32)
    if VIA_BF16:
        amax = _to_bf16(amax)
    scale, inverse = choose_scales(amax, None, tl.uint8, tl.uint8, True)
    if HOPPER and VIA_BF16:
        even, odd = split_pairs(x)
        codes = pack_pairs(even, odd, inverse)
    else:
        codes = encode(_to_bf16(x) if VIA_BF16 else x, inverse, tl.uint8)
    return codes, scale


@triton.jit
def _to_fp8(x, SIZE: tl.constexpr, TYPE: tl.constexpr):
    """Values under one scale for each vector, and that scale."""
    amax = tl.maximum(maximum(tl.abs(x), SIZE), 1e-4)
    _, scale, inverse = power_above(amax, 448.0 if TYPE.is_fp8e4nv() else 224.0)
    return encode(x, inverse, TYPE), scale


@triton.jit
def _to_bf16(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _load_angles(row, stride, first, mask, PIECE: tl.constexpr, ROTARY: tl.constexpr):
    """From a row of cosines and then sines. `first` counts from the first dimension that turns."""
    end, sines = tl.where(mask, ROTARY // 2, 0), row + ROTARY // 2 * tl.cast(stride, tl.int64)
    cos = load_run(row, stride, first // 2, PIECE // 2, end, 1)
    return cos, load_run(sines, stride, first // 2, PIECE // 2, end, 0)


@triton.jit
def _rotate(x, cos, sin):
    even, odd = split_pairs(x)
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


@triton.jit
def quantize(
    x, x_strides, x_stride, values, values_strides, values_stride, scales, scales_strides,
    sizes, groups, THREADS: tl.constexpr, PIECE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """`sizes` is the shape of `scales`. The strides in tuples step through that shape."""
    group, first = locate_threads(THREADS, 32, PIECE)
    mask, rest = group < groups, tl.minimum(group, groups - 1)
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        index = rest % sizes[dim] if dim else rest
        x += index * x_strides[dim]
        values += index * values_strides[dim]
        scales += index * scales_strides[dim]
        rest //= sizes[dim]
    fetch_into_cache(x, HOPPER)
    follow_previous_kernel(HOPPER)
    piece = load_run(x, x_stride, first, PIECE)
    codes, scale = _to_mxfp4(piece, x.dtype.element_ty == tl.bfloat16, HOPPER)
    store_piece(values, values_stride, first // 2, codes, mask, 1, None)
    tl.store(scales, scale, mask & (first == 0))


@triton.jit(do_not_specialize=["scales_token"])
def quantize_queries(
    q, q_token, q_head, q_column, positions, positions_token, table, table_row, table_column,
    weights, weights_token, weights_head, weight_scale,
    values, values_token, values_head, values_column,
    scales, scales_token, scales_head, scales_column,
    scaled_weights, scaled_token, scaled_head, rows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, FIRST: tl.constexpr,
    APART: tl.constexpr, THREADS: tl.constexpr, PIECE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """`rows` counts the heads of all tokens. With fp8 `values`, `scales` is None."""
    row, first = locate_threads(THREADS, SIZE, PIECE)
    mask, row = row < rows, tl.minimum(row.to(tl.int32), rows - 1)
    token, head = (row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    follow_previous_kernel(HOPPER)
    position = tl.load(positions + token * positions_token)
    weight = tl.load(weights + token * weights_token + head * weights_head)
    x = load_piece(q + token * q_token + head * q_head, q_column, first, PIECE, APART)
    angles = table + position * table_row
    cos, sin = _load_angles(angles, table_column, first - FIRST, mask, PIECE, ROTARY)
    x = _rotate(x, cos, sin)

    values += token * values_token + head * values_head
    if scales is None:
        codes, scale = _to_fp8(_to_bf16(x), SIZE, values.dtype.element_ty)
        store_piece(values, values_column, first, codes, mask, APART, None)
        weight_scale *= scale
    else:
        codes, scale = _to_mxfp4(x, True, HOPPER)
        store_piece(values, values_column, first // 2, codes, mask, APART, None)
        scales += token * scales_token + head * scales_head
        tl.store(scales + first.to(tl.int64) // 32 * scales_column, scale, mask & (first % 32 == 0))
    scaled_weights += token * scaled_token + head * scaled_head
    tl.store(scaled_weights, weight.to(tl.float32) * weight_scale, mask & (first == 0))


@triton.jit(do_not_specialize=["table_rows", "tokens"])
def store_keys(
    k, k_token, k_column, positions, positions_token, table, table_row, table_column, table_rows,
    norm, norm_column, bias, bias_column, eps, cache, cache_page, slots, slots_token, tokens,
    RATIO: tl.constexpr, ENTRIES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    ROTARY: tl.constexpr, FIRST: tl.constexpr, APART: tl.constexpr, THREADS: tl.constexpr,
    PIECE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With a bias the norm is LayerNorm. `cache` is uint8 for MXFP4, and else of the keys' type."""
    token, first = locate_threads(THREADS, SIZE, PIECE)
    is_real, token = token < tokens, tl.minimum(token, tokens - 1)
    k += token * k_token
    positions += token * positions_token
    slots += token * slots_token
    if HOPPER:  # what the kernel before did not write is unlikely to be in the cache
        column = first.to(tl.int64)
        fetch_into_cache(slots, HOPPER)
        if tl.program_id(0) == 0:  # requests for one line would wait for each other
            fetch_into_cache(norm + column * norm_column, HOPPER)
            if bias is not None:
                fetch_into_cache(bias + column * bias_column, HOPPER)
        # That kernel may yet write the positions, so these serve only as a hint.
        likely = tl.minimum(tl.load(positions, volatile=True) + 1 - RATIO, table_rows - 1)
        likely_row = table + tl.maximum(likely, 0) * table_row
        fetch_into_cache(likely_row + column * ROTARY // SIZE * table_column, HOPPER)
    follow_previous_kernel(HOPPER)
    slot, position = tl.load(slots), tl.load(positions)
    stored = is_real & (slot >= 0) & ((position + 1) % RATIO == 0)

    x = load_piece(k, k_column, first, PIECE, APART)
    gain = load_piece(norm, norm_column, first, PIECE, APART)
    first_of_group = table + (position + 1 - RATIO) * table_row
    cos, sin = _load_angles(first_of_group, table_column, first - FIRST, stored, PIECE, ROTARY)
    if bias is not None:
        x -= total(x, SIZE) / SIZE
    x = x * tl.rsqrt(total(x * x, SIZE) / SIZE + eps) * gain
    if bias is not None:
        x += load_piece(bias, bias_column, first, PIECE, APART)
    x = _rotate(_to_bf16(x), cos, sin)

    page, entry = cache + slot // ENTRIES * cache_page, (slot % ENTRIES).to(tl.int32)
    if cache.dtype.element_ty == tl.uint8:
        codes, scale = _to_mxfp4(x, True, HOPPER)
        values = page + value_offset(entry, 0, SIZE, TILE)
        store_piece(values, 1, first // 2, codes, stored, APART, TILE)
        scales = page + scale_offset(entry, first // 32, ENTRIES, SIZE, TILE)
        tl.store(scales, scale, stored & (first % 32 == 0))
    else:
        codes, scale = _to_fp8(_to_bf16(x), SIZE, cache.dtype.element_ty)
        values = page + value_offset(entry, 0, 2 * SIZE, TILE)
        store_piece(values, 1, first, codes, stored, APART, TILE)
        scales = (page + ENTRIES * SIZE).to(tl.pointer_type(tl.float32))
        tl.store(scales + entry, scale, stored & (first == 0))
