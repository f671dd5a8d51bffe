# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Decodes and encodes tiles of the block formats. A tile may have any leading dimensions."""

import triton
import triton.language as tl

from infercts.kernels.pieces_kernel import split_pairs

LEAST_AMAX = tl.constexpr(1e-10)


@triton.jit
def _from_e2m1(code):
    # In the low end of an fp16, an e2m1 code means its value times 2^-14, the subnormal one too.
    return ((code & 7) << 9 | (code & 8) << 12).to(tl.float16, bitcast=True)


@triton.jit
def from_e8m0(exponents):
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _by_block(tile, BLOCKS: tl.constexpr):
    return tile.reshape(tile.shape[:-1] + [BLOCKS, tile.shape[-1] // BLOCKS])  # noqa: RUF005


@triton.jit
def unpack(values, scales, DTYPE: tl.constexpr):
    """e4m3 [..., K] or e2m1 pairs [..., K / 2], times e8m0 or e4m3 scales [..., blocks].

    That is exact in bf16. With e4m3 scales it is exact in fp16 too.
    """
    if values.dtype == tl.uint8:
        codes = values.to(tl.uint16)
        numbers = tl.interleave(_from_e2m1(codes), _from_e2m1(codes >> 4)) * 16384.0
    else:
        numbers = values.to(tl.float16)
    factors = from_e8m0(scales) if scales.dtype == tl.uint8 else scales.to(tl.float16)
    products = _by_block(numbers, scales.shape[-1]) * tl.expand_dims(factors, -1)
    return products.reshape(numbers.shape).to(DTYPE)


@triton.jit
def power_above(amax, LIMIT: tl.constexpr, LEAST: tl.constexpr = 1):
    """The least power of two that is amax / LIMIT or more: in e8m0, in fp32, and its inverse.

    The bits make it exact. LEAST is in e8m0.
    """
    limit = tl.full([], LIMIT, tl.float32).to(tl.int32, bitcast=True)
    exponent = tl.maximum((amax.to(tl.int32, bitcast=True) - limit + 0x7FFFFF >> 23) + 127, LEAST)
    return exponent.to(tl.uint8), from_e8m0(exponent), from_e8m0(254 - exponent)


@triton.constexpr_function
def largest(element):
    return 6.0 if element == tl.uint8 else 240.0 if element == tl.float8e4b8 else 448.0


@triton.jit
def choose_scales(
    amax, global_scale, ELEMENT: tl.constexpr, SCALE: tl.constexpr, POWER_OF_TWO: tl.constexpr
):
    """From blocks' largest magnitudes: the scales to store, and the factors for `encode`.

    ELEMENT and SCALE are the stored types. Only e4m3 scales have a `global_scale`.
    """
    LIMIT: tl.constexpr = largest(ELEMENT)
    if tl.uint8 == SCALE:
        scales, _, inverses = power_above(amax, LIMIT)
    elif tl.float8e4nv == SCALE:
        scales = tl.minimum(amax * tl.div_rn(1.0, LIMIT * global_scale), 448.0).to(SCALE)
        divisors = scales.to(tl.float32) * global_scale
        inverses = tl.where(divisors > 0, 1.0 / divisors, 0.0)
    elif POWER_OF_TWO:
        _, scales, inverses = power_above(tl.maximum(amax, LEAST_AMAX), LIMIT)
    else:
        scales = tl.maximum(amax, LEAST_AMAX) * (1.0 / LIMIT)
        inverses = 1.0 / scales
    return scales, inverses


@triton.jit
def _to_e2m1(x, inverses):
    """The code rises by 4, 2 and 1 over the three steps of 2 from 0 to 6.

    In a sum with 2^23, the adder rounds it. A GPU clamps to 0 and 1 in the product's instruction.
    """
    size, half, code = tl.abs(x), 0.5 * inverses, tl.full([], 8388608.0, tl.float32)
    for step in tl.static_range(3):
        code += tl.clamp(size * half - step, 0.0, 1.0) * (4 >> step)
    return code.to(tl.int32, bitcast=True) | x.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit
def encode(x, inverses, ELEMENT: tl.constexpr):
    """fp32 x times `inverses`, to nearest even: e2m1 pairs for uint8, which saturate; or e4m3,
    which must be in range, as it is under `choose_scales`.
    """
    if tl.uint8 == ELEMENT:
        even, odd = split_pairs(_to_e2m1(x, inverses))
        values = (even + odd * 16).to(tl.uint8)
    else:
        values = (x * inverses).to(ELEMENT)
    return values


@triton.jit
def quantize_tile(
    x, global_scale, BLOCK: tl.constexpr, ELEMENT: tl.constexpr, SCALE: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """fp32 [..., K] in blocks of 1 by BLOCK, to values and scales [..., K / BLOCK]."""
    blocks = _by_block(x, x.shape[-1] // BLOCK)
    amax = tl.max(tl.abs(blocks), -1)
    scales, inverses = choose_scales(amax, global_scale, ELEMENT, SCALE, POWER_OF_TWO)
    values = encode(blocks, tl.expand_dims(inverses, -1), ELEMENT)
    return values.reshape(x.shape[:-1] + [values.shape[-2] * values.shape[-1]]), scales  # noqa: RUF005
