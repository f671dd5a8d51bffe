"""Small kernels for the interpreter's self-tests."""

import triton
import triton.language as tl


@triton.jit
def convert(source, result, COUNT: tl.constexpr, ROUNDING: tl.constexpr):
    offs = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    value = tl.load(source + offs).to(result.dtype.element_ty, fp_downcast_rounding=ROUNDING)
    tl.store(result + offs, value)


@triton.jit
def compute(a, b, result, OPERATION: tl.constexpr):
    offs = tl.arange(0, 64)
    x, y = tl.load(a + offs), tl.load(b + offs)
    if OPERATION == "add":
        value = x + y
    elif OPERATION == "multiply":
        value = x * y
    elif OPERATION == "negate":
        value = -x
    elif OPERATION == "less":
        value = x < y
    elif OPERATION == "maximum":
        value = tl.maximum(x, y)
    elif OPERATION == "constant":
        value = x * 1.5
    elif OPERATION == "fma":
        value = tl.fma(x, y, x)
    elif OPERATION == "cumsum":
        value = tl.cumsum(x, 0)
    elif OPERATION == "cumprod":
        value = tl.cumprod(tl.where(x < 0, -2.0, 0.5).to(x.dtype), 0)
    elif OPERATION == "argmax":
        value = tl.argmax(y, 0) + tl.zeros([64], tl.int32)
    elif OPERATION == "max":
        value = tl.max(x, 0) + tl.zeros([64], tl.float32)
    else:
        value = tl.sum(x, 0).to(tl.float32) + tl.zeros([64], tl.float32)
    tl.store(result + offs, value.to(tl.float32))


@triton.jit
def multiply_matrices(a, b, result):
    offs = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(result + offs, tl.dot(tl.load(a + offs), tl.load(b + offs)))


@triton.jit
def count_to(bound, result):
    total = 0
    for _ in range(tl.load(bound)):
        total += 1
    tl.store(result, total)


@triton.jit
def fill_if_positive(flag, result):
    offs = tl.arange(0, 4)
    tl.store(result + offs, 1, mask=(offs < 2) & (tl.load(flag) > 0))


@triton.jit
def touch(memory, row, stride, ACCESS: tl.constexpr):
    pointer = memory + row * stride
    if ACCESS == "load":
        tl.load(pointer)
    elif ACCESS == "store":
        tl.store(pointer, 1)
    elif ACCESS == "atomic":
        tl.atomic_add(pointer, 1)
    else:
        tl.load(pointer, mask=row < 0, other=0)


@triton.jit
def load_half(source, result):
    offs = tl.arange(0, 4)
    tl.store(result + offs, tl.load(source + offs, mask=offs < 2))


@triton.jit
def take_tickets(counter, tickets):
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


@triton.jit
def multiply_integers(result, narrow, wide: tl.int64):
    tl.store(result, narrow * wide)


@triton.jit
def clamp_to_unit(x):
    offs = tl.arange(0, 2)
    tl.store(
        x + offs, tl.where(offs == 0, tl.maximum(tl.load(x), 0.0), tl.minimum(tl.load(x), 1.0))
    )


@triton.jit
def multiply_fp4(a, a_scales, b, b_scales, result):
    rows = tl.arange(0, 64)[:, None]
    values, scales = rows * 64 + tl.arange(0, 64), rows * 4 + tl.arange(0, 4)
    left, right = tl.load(a + values), tl.load(b + values)
    left_scales, right_scales = tl.load(a_scales + scales), tl.load(b_scales + scales)
    tl.store(
        result + values, tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1")
    )
