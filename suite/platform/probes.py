"""The smallest Triton kernels that show one property of a card each."""

import triton
import triton.language as tl

from infercts.kernels.barrier import memory_barrier
from infercts.kernels.matmul.formats_kernel import encode

BLOCK, STREAMED = 1024, 4096


@triton.jit
def stream(source, sums, SIZE: tl.constexpr):
    """Reads, and next to nothing else. With a size of 0, it is the empty kernel."""
    if SIZE:
        program = tl.program_id(0)
        tl.store(sums + program, tl.sum(tl.load(source + program * SIZE + tl.arange(0, SIZE))))


@triton.jit
def convert(source, out, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offs, tl.load(source + offs).to(out.dtype.element_ty))


@triton.jit
def convert_to_fp4(source, out, ARCH: tl.constexpr, BLOCK: tl.constexpr):
    """By the card's instruction if it has one. That converts a pair, here one value twice."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offs).to(tl.float32)
    if ARCH == "sm_120" or ARCH == "sm_121":
        ptx: tl.constexpr = "{.reg .b8 p; cvt.rn.satfinite.e2m1x2.f32 p, $1, $1; cvt.u32.u8 $0, p;}"
        code = tl.inline_asm_elementwise(ptx, "=r,f", [x], tl.int32, True, 1)
    elif ARCH == "gfx950":
        gcn: tl.constexpr = "v_cvt_scalef32_pk_fp4_f32 $0, $1, $1, 1.0\ns_nop 1"
        code = tl.inline_asm_elementwise(gcn, "=&v,v", [x], tl.int32, True, 1)
    else:
        code = encode(tl.interleave(x, x), 1.0, tl.uint8)
    tl.store(out + offs, (code & 15).to(tl.uint8))


@triton.jit
def _tile(matrix, COLUMNS: tl.constexpr, index):
    offs = (index * 64 + tl.arange(0, 64))[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return matrix + offs


@triton.jit
def multiply(a, b, out, steps):
    """out[p] [64, 64] is the sum of a[p, s] b[p, s]^T over the steps, each [64, 128]."""
    total = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        index = tl.program_id(0) * steps + step
        total = tl.dot(tl.load(_tile(a, 128, index)), tl.load(_tile(b, 128, index)).T, total)
    tl.store(_tile(out, 64, tl.program_id(0)), total)


@triton.jit
def multiply_fp4(a, a_scales, b, b_scales, out):
    index = tl.program_id(0)
    left, left_scales = tl.load(_tile(a, 64, index)), tl.load(_tile(a_scales, 4, index))
    right, right_scales = tl.load(_tile(b, 64, index)), tl.load(_tile(b_scales, 4, index))
    product = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1")
    tl.store(_tile(out, 64, index), product)


@triton.jit
def contend(
    values, counts, sums, maxima, tickets, winners, BINS: tl.constexpr, BLOCK: tl.constexpr
):
    """Every lane of every program meets the others in a few words."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + offs)
    tl.store(tickets + offs, tl.atomic_add(counts + offs % BINS, 1))
    tl.atomic_add(sums + offs % BINS, value)
    tl.atomic_max(maxima + offs % BINS, value)
    was_free = tl.atomic_cas(winners, 0, tl.program_id(0) + 1) == 0
    tl.store(winners + 1 + tl.program_id(0), was_free.to(tl.int32))


@triton.jit
def hand_over(
    values, parts, arrivals, total, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr, CDNA: tl.constexpr
):
    """The last program to arrive sums what all stored before their release. None waits."""
    offs = tl.arange(0, BLOCK)
    own = tl.program_id(0) * BLOCK + offs
    tl.store(parts + own, tl.load(values + own))
    memory_barrier(CDNA)
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == PROGRAMS - 1:
        tl.debug_barrier()
        sums = tl.zeros([BLOCK], tl.int32)
        for program in range(PROGRAMS):
            sums += tl.load(parts + program * BLOCK + offs, cache_modifier=".cg")
        tl.store(total + offs, sums)


@triton.jit
def exchange(pool, offsets, new, old, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    at = pool + tl.load(offsets + index)
    tl.store(old + index, tl.load(at))
    tl.store(at, tl.load(new + index))


@triton.jit
def accumulate(x, total, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    tl.store(total + offs, 2 * tl.load(total + offs) + tl.load(x + offs))


@triton.jit
def soften(scores, out):
    """Softmax over each row of 64."""
    x = tl.load(_tile(scores, 64, tl.program_id(0)))
    weight = tl.exp(x - tl.max(x, 1)[:, None])
    tl.store(_tile(out, 64, tl.program_id(0)), weight / tl.sum(weight, 1)[:, None])
