# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A barrier for the warps of a program that pass values through global memory."""

import triton
import triton.language as tl


@triton.jit
def memory_barrier(CDNA: tl.constexpr):
    """On AMD, Triton's barrier does not wait for global loads and stores that are in flight."""
    if CDNA:
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
