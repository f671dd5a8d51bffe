# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""What the kernels do on Hopper alone. None of it changes a bit of any result."""

import triton
import triton.language as tl

from infercts.kernels.device import active_target, triton_before

# Gluon's names change between releases. Later ones get the portable kernels until they are tried.
_KNOWS_GLUON = triton_before(3, 10)

# Nibble n of both halves goes to bits 6 to 8 and, for its sign, bit 15: one product does both.
_UNPACK = tl.constexpr(
    "{ .reg .b32 words, undo, t; mov.b32 undo, 0x7E807E80;"
    + "".join(
        f"shr.u32 words, $4, {n // 2 * 8}; and.b32 t, words, {0x000F000F << n % 2 * 4};"
        f"mul.lo.u32 t, t, {0x1040 >> n % 2 * 4}; and.b32 t, t, 0x81C081C0;"
        f"mul.bf16x2 t, t, undo; mul.bf16x2 ${n}, t, $5;"
        for n in range(4)
    )
    + "}"
)
_UNPACK_TINY = tl.constexpr(_UNPACK.value.replace("mul.bf16x2 t, t, undo;", ""))


def is_active() -> bool:
    return getattr(active_target(), "arch", None) == 90


def runs_gluon() -> bool:
    return _KNOWS_GLUON and is_active()


def launch_options(registers: int | None = None) -> dict[str, int]:
    """For a kernel that calls `follow_previous_kernel` before it touches memory.

    `registers` is what ptxas may use for a thread, in place of its own aim.
    """
    if not is_active():
        return {"HOPPER": False}
    return {"HOPPER": True, "launch_pdl": True} | ({"maxnreg": registers} if registers else {})


@triton.jit
def follow_previous_kernel(HOPPER: tl.constexpr):
    """A kernel is launched while the one before it still runs, and waits here for its results."""
    if HOPPER:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def fetch_into_cache(places, HOPPER: tl.constexpr):
    """A hint, for memory that will be read soon. The kernel before may still write there."""
    if HOPPER:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [places.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def unpack_pairs(words, scales, TINY: tl.constexpr = False):
    """Each nibble of the 16-bit words times its bf16 scale, two words to an instruction.

    With TINY, the results are 2^126 times too small, which saves a product.
    """
    CODE: tl.constexpr = _UNPACK_TINY if TINY else _UNPACK
    return tl.inline_asm_elementwise(
        CODE, "=&r,=&r,=&r,=&r,r,r", [words, scales], (tl.bfloat16,) * 4, is_pure=True, pack=2
    )


# A code is the least of 7, 2|x|, |x| + 2 and |x| / 2 + 4. In a sum with 2^7 (0x4300), the bf16
# adder rounds each. Word n holds elements n and n + 4.
_PACK = tl.constexpr(
    "{ .reg .b32 w<4>, k, size, slope, code, line;"
    f"mov.b32 $0, {-0x43004300 * 0x1111 % 2**32};"  # takes each 2^7 off again
    + "".join(
        f"cvt.rn.bf16x2.f32 w{n}, ${first + 2}, ${first}; abs.bf16x2 size, w{n};"
        f"prmt.b32 slope, ${9 + n // 2}, ${11 + n // 2}, 0x7632; mov.b32 code, 0x43074307;"
        + "".join(
            f"mov.b32 k, {factor * 0x10001}; mul.bf16x2 line, slope, k;"
            f"mov.b32 k, {base * 0x10001}; fma.rn.bf16x2 line, size, line, k;"
            "min.bf16x2 code, code, line;"
            for factor, base in ((0x4000, 0x4300), (0x3F80, 0x4302), (0x3F00, 0x4304))
        )
        + f"mad.lo.u32 $0, code, {16**n}, $0;"
        for n, first in enumerate((1, 5, 2, 6))
    )
    + "prmt.b32 k, w0, w2, 0xFBD9; and.b32 k, k, 0x08080808; or.b32 $0, $0, k;"  # the signs
    "prmt.b32 k, w1, w3, 0xFBD9; and.b32 k, k, 0x80808080; or.b32 $0, $0, k; }"
)


@triton.jit
def pack_pairs(even, odd, inverses):
    """e2m1 bytes of finite fp32 values, rounded to bf16 and then times powers of two.

    bf16 holds all of those exactly, so two go to an instruction.
    """
    return tl.inline_asm_elementwise(
        _PACK, "=&r" + ",r" * 12, [even, odd, inverses], tl.uint8, is_pure=True, pack=4
    )


# The upper half of an fp32 that came from fp8 is the same value in bf16, or NaN.
_WIDEN_FOUR, _WIDEN_PAIRS = (
    tl.constexpr(
        "{ .reg .b16 h<4>; .reg .b32 t<4>; mov.b32 {h0, h1}, $2;"
        "cvt.rn.f16x2.e4m3x2 t0, h0; cvt.rn.f16x2.e4m3x2 t1, h1;"
        "mov.b32 {h0, h1}, t0; mov.b32 {h2, h3}, t1;"
        + "".join(f"cvt.f32.f16 t{n}, h{n};" for n in range(4))
        + "prmt.b32 $0, t{}, t{}, 0x7632; prmt.b32 $1, t{}, t{}, 0x7632;".format(*order)
        + "}"
    )
    for order in ("0123", "0213")
)


@triton.jit
def widen_fp8(codes):
    """The bytes of e4m3fn values as bf16, four at a time."""
    return tl.inline_asm_elementwise(
        _WIDEN_FOUR, "=&r,=&r,r", [codes], tl.bfloat16, is_pure=True, pack=4
    )


@triton.jit
def widen_fp8_pairs(words):
    """Likewise for the low and the high bytes of 16-bit words."""
    return tl.inline_asm_elementwise(
        _WIDEN_PAIRS, "=&r,=&r,r", [words], (tl.bfloat16,) * 2, is_pure=True, pack=2
    )


@triton.jit
def prefetch_rows(matrix, first, rows, ROWS: tl.constexpr, BYTES: tl.constexpr):
    """The first BYTES of rows, into L2. That is safe even while an earlier kernel writes them.

    The rows must be dense, and aligned to 16 bytes.
    """
    start, stride_row, _, width = matrix
    ITEM: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    thread = tl.arange(0, 128)
    has_row = (thread < ROWS) & (first + thread < rows)
    size = tl.where(has_row, tl.minimum(width * ITEM & -16, BYTES), 0)
    prefetch_runs(start + (first + thread).to(tl.int64) * stride_row, size)


@triton.jit
def prefetch_runs(starts, sizes):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [starts, sizes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
