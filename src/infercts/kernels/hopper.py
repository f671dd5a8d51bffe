# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The two things that the kernels do on Hopper alone. Neither changes a bit of any result."""

import triton
import triton.language as tl

from infercts.kernels.device import active_target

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
def unpack_pairs(words, scales, TINY: tl.constexpr = False):
    """Each nibble of the 16-bit words times its bf16 scale, two words to an instruction.

    With TINY, the results are 2^126 times too small, which saves a product.
    """
    CODE: tl.constexpr = _UNPACK_TINY if TINY else _UNPACK
    return tl.inline_asm_elementwise(
        CODE, "=&r,=&r,=&r,=&r,r,r", [words, scales], (tl.bfloat16,) * 4, is_pure=True, pack=2
    )
