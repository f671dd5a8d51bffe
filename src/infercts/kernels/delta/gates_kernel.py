# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""What both forms of the rule compute from a token before they touch the state."""

import triton
import triton.language as tl


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)


@triton.jit
def log_decay(a, a_log, dt_bias):
    x = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) alone would lose the weak decays, which are those that last.
    tail = tl.where(small < 2**-8, small - 0.5 * small * small, tl.log(1 + small))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + tail)


@triton.jit
def write_strength(b):
    return 1 / (1 + tl.exp(-b.to(tl.float32)))
