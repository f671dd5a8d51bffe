# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Writes new tokens to their slots: as they are, as fp8, or in DeepSeek's packed formats."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.matmul.formats_kernel import power_above
from infercts.kernels.pieces_kernel import load_run, locate_threads, maximum
from infercts.kernels.tokenwise.tile_kernel import at, locate


@triton.jit
def _write(x, cache, strides, descale, slot, page_size, head, column, mask, MOST: tl.constexpr):
    if descale is not None:
        x = x.to(tl.float32) * tl.div_rn(1.0, tl.load(descale))
    if MOST is not None:
        x = tl.clamp(x.to(tl.float32), -MOST, MOST)
    entry = cache + slot // page_size * strides[0] + slot % page_size * strides[1]
    target = (entry + head * strides[2])[:, None] + column * strides[3]
    tl.store(target, x.to(cache.dtype.element_ty), mask & (slot >= 0)[:, None])


@triton.jit(do_not_specialize=["tokens", "heads", "page_size"])
def store_rows(
    k, k_strides, k_cache, k_cache_strides, k_descale, k_width,
    v, v_strides, v_cache, v_cache_strides, v_descale, v_width,
    slots, slots_stride, tokens, heads, width, page_size,
    MOST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """`width` is the greater of the two, and MOST is fp8's limit. A latent cache has no v."""
    follow_previous_kernel(HOPPER)
    token, head, column, mask = locate(tl.program_id(0), tokens, heads, width, ROWS, COLUMNS)
    slot = tl.load(slots + token * slots_stride, token < tokens, other=-1)
    in_k = mask & (column < k_width)
    keys = tl.load(at(k, k_strides, token, head, column), in_k)
    if v is not None:
        in_v = mask & (column < v_width)
        values = tl.load(at(v, v_strides, token, head, column), in_v)
        _write(
            values, v_cache, v_cache_strides, v_descale, slot, page_size, head, column, in_v, MOST
        )
    _write(keys, k_cache, k_cache_strides, k_descale, slot, page_size, head, column, in_k, MOST)


@triton.jit(do_not_specialize=["tokens", "page_size"])
def store_packed(
    x, x_strides, cache, page_stride, slots, slots_stride, tokens, page_size,
    V4: tl.constexpr, TOKENS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A key has e4m3 columns, a power-of-two scale for each group of them, and 64 bf16 columns."""
    QUANTIZED: tl.constexpr = 448 if V4 else 512
    GROUP: tl.constexpr = 64 if V4 else 128
    PIECE: tl.constexpr = 16
    LEAST_EXPONENT: tl.constexpr = 127 - (22 if V4 else 13)  # the floors of vLLM's writers
    token, first = locate_threads(TOKENS * 512 // PIECE, 512, PIECE)
    exists, token = token < tokens, tl.minimum(token, tokens - 1)
    follow_previous_kernel(HOPPER)
    slot, x = tl.load(slots + token * slots_stride), x + token * x_strides[0]
    body = load_run(x, x_strides[1], first, PIECE, QUANTIZED, 0)
    tail_column = first // 8 + tl.arange(0, PIECE // 8)
    tail = tl.load(x + (QUANTIZED + tail_column).to(tl.int64) * x_strides[1])

    exponent, scale, inverse = power_above(maximum(tl.abs(body), GROUP), 448.0, LEAST_EXPONENT)
    codes = (body * inverse).to(tl.float8e4nv).to(tl.uint8, bitcast=True)

    page, entry = cache + slot // page_size * page_stride, slot % page_size
    is_real, group = exists & (slot >= 0), first // GROUP
    has_scale = is_real & (first % GROUP == 0)
    if V4:
        key = page + entry * 576
        tail_bytes = key + 448
        tl.store(page + page_size * 576 + entry * 8 + group, exponent, has_scale)
    else:
        key = page + entry * 656
        tail_bytes = key + 528
        tl.store((key + 512).to(tl.pointer_type(tl.float32)) + group, scale, has_scale)
    tl.store(tail_bytes.to(tl.pointer_type(tl.bfloat16)) + tail_column, tail, is_real)
    tl.store(key + first + tl.arange(0, PIECE), codes, is_real & (first < QUANTIZED))
