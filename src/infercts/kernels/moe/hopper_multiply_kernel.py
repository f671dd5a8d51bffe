# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""`multiply` for large layers on Hopper, in Gluon. The portable kernel gives the same bits.

A program takes tiles in turn. Four warps fetch operands into a ring of stages, and run ahead into
the next tile. Two groups of four warps each multiply half of a tile's rows. They share no barrier,
so one can unpack or scale while the other has the matrix unit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infercts.kernels.matmul.hopper_fetch_kernel import await_previous_kernel
from infercts.kernels.moe.fp4_kernel import E4M3_HEADROOM
from infercts.kernels.moe.hopper_fetch_kernel import Ring, Work, fetch, tile_of, weight_rows
from infercts.kernels.moe.hopper_step_kernel import add_fp4, add_fp8, add_plain
from infercts.kernels.moe.multiply_kernel import MATRIX_ARGUMENTS, glu

THREAD_REGISTERS = gl.constexpr(168)  # at the launch; the three groups then share them unevenly


@gluon.jit
def _store(total, pairs, block, work, results, KIND: gl.constexpr):
    """Rows of `out` are padded to whole tiles."""
    out, stride_out, alpha, beta, limit = results
    UNITS: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[1]
    HALF: gl.constexpr = UNITS // 2
    LINES: gl.constexpr = gl.BlockedLayout([8, 1], [HALF // 8, 256 // HALF], [1, 4], [0, 1])
    pair = gl.load(pairs + gl.arange(0, TOKENS, gl.SliceLayout(0, LINES)))[None, :]
    out += pair.to(gl.int64) * stride_out
    if work.gated:
        by_half = total.reshape(UNITS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
        gate, up = gl.split(by_half.reshape(HALF, TOKENS, 2))
        h = glu(gate, up, alpha, beta, limit).to(out.dtype.element_ty)
        place = gl.arange(0, HALF, gl.SliceLayout(1, LINES))[:, None]
        if KIND == "unpacked":  # in the order of `source_column`, the groups take turns by 4
            unit = block * HALF + gl.arange(0, HALF, gl.SliceLayout(1, h.type.layout))[:, None]
            h = gl.where(unit < work.size, h, 0.0).reshape(2, 4, 2, 4, TOKENS)
            h = h.permute(1, 3, 0, 2, 4).reshape(HALF, TOKENS)
            place = block // 2 * UNITS + block % 2 * 4 + place // 4 * 8 + place % 4
        else:
            place += block * HALF
        gl.store(out + place, gl.convert_layout(h, LINES), pair >= 0)
    else:
        column = block * UNITS + gl.arange(0, UNITS, gl.SliceLayout(1, LINES))[:, None]
        gl.store(out + column, gl.convert_layout(total.to(out.dtype.element_ty), LINES), pair >= 0)


@gluon.jit
def _store_in_parts(total, pairs, block, work, results, KIND: gl.constexpr):
    """The stages leave little shared memory in which to transpose a tile."""
    if total.numel > 4096:
        left, right = gl.split(
            total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1)
        )
        _store_in_parts(left, pairs, block, work, results, KIND)
        _store_in_parts(right, pairs + left.shape[1], block, work, results, KIND)
    else:
        _store(total, pairs, block, work, results, KIND)


@gluon.constexpr_function
def _part(width, n):
    """A width is one power of two, or the sum of two."""
    first = 1 << width.bit_length() - 1
    return (first, width - first)[n]


@gluon.constexpr_function
def _sums_layout(tokens, kind):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 32 if kind == "fp8" else 16])


@gluon.jit
def _multiply_tile(
    ring, work, finish, results, tile, count,
    KIND: gl.constexpr, BLOCK: gl.constexpr, GROUP: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    """Takes the slot's first WIDTH pairs. `count` steps have come before."""
    factors, stride_factors, bias, stride_bias_expert, stride_bias_row, has_bias = finish
    slot, expert, block = tile[0], tile[1], 2 * tile[3] + GROUP
    STAGES: gl.constexpr = ring.full.shape[0]
    UNITS: gl.constexpr = ring.weight_scales.shape[1] // 2
    sums = ()
    for n in gl.static_range(1 + (_part(WIDTH, 1) > 0)):
        sums += (
            gl.zeros([UNITS, _part(WIDTH, n)], gl.float32, _sums_layout(_part(WIDTH, n), KIND)),
        )
    rows = weight_rows(block, work, UNITS, gl.SliceLayout(1, sums[0].type.layout))
    offset = gl.load(bias + expert * stride_bias_expert + rows * stride_bias_row, has_bias != 0, 0)
    factor = gl.load(factors + expert * stride_factors) if KIND == "unpacked" else 1.0
    for step in range(work.steps):  # Triton 3.6 would lose a `count` that only bounds a loop
        stage = (count + step) % STAGES
        mbarrier.wait(ring.full.index(stage), (count + step) // STAGES & 1)
        if KIND == "plain":
            sums = add_plain(sums, ring, stage, GROUP)
        elif KIND == "fp8":
            sums = add_fp8(sums, ring, stage, GROUP)
        else:
            sums = add_fp4(sums, ring, stage, GROUP, BLOCK)
    if BLOCK == 16:
        factor *= 2**E4M3_HEADROOM
    pairs = work.slot_pairs + slot * (ring.tokens[0].shape[1] + ring.tokens[1].shape[1])
    for n in gl.static_range(len(sums)):
        own = gl.convert_layout(offset.to(gl.float32), gl.SliceLayout(1, sums[n].type.layout))
        total = sums[n] * factor + own[:, None]
        _store_in_parts(total, pairs + n * sums[0].shape[1], block, work, results, KIND)


@gluon.jit
def _multiply(
    ring, work, finish, results,
    KIND: gl.constexpr, BLOCK: gl.constexpr, GROUP: gl.constexpr, WIDTHS: gl.constexpr,
):  # fmt: skip
    """A tile is multiplied at the least width that covers its pairs. WIDTHS begin with 0."""
    count, following = 0, tile_of(gl.program_id(0), work)
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile, following = following, tile_of(number + gl.num_programs(0), work)
        for n in gl.static_range(1, len(WIDTHS)):
            if (tile[2] > WIDTHS[n - 1]) & (tile[2] <= WIDTHS[n]):
                _multiply_tile(
                    ring, work, finish, results, tile, count, KIND, BLOCK, GROUP, WIDTHS[n]
                )
        count += work.steps


@gluon.jit
def _ring(
    TYPE: gl.constexpr, w, SCALE: gl.constexpr, BLOCK: gl.constexpr,
    TOKENS: gl.constexpr, EXTRA: gl.constexpr, DEPTH: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    LINES: gl.constexpr = gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    GROUPS: gl.constexpr = w.block_shape[1]
    HAS_SCALES: gl.constexpr = TYPE.primitive_bitwidth == 8
    ring = Ring(
        gl.allocate_shared_memory(w.dtype, [STAGES, 1, GROUPS, 2, 8, w.block_shape[4]], w.layout),
        gl.allocate_shared_memory(SCALE, [STAGES * (2 if BLOCK == 16 else 1), 16 * GROUPS], FLAT),
        (
            gl.allocate_shared_memory(TYPE, [STAGES, TOKENS, DEPTH], LINES),
            gl.allocate_shared_memory(TYPE, [STAGES, EXTRA, DEPTH], LINES),
        ),
        (
            gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS if HAS_SCALES else 1], FLAT),
            gl.allocate_shared_memory(gl.float32, [STAGES, EXTRA if HAS_SCALES else 1], FLAT),
        ),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=128 + 1)  # each fetcher, and the bulk copy
        mbarrier.init(ring.empty.index(stage), count=2)
    return ring


@gluon.jit(
    do_not_specialize=[*MATRIX_ARGUMENTS, "a_scales", "pairs_per_row", "blocks", "in_runs", "gated"]
)
def multiply_in_turn(
    a, stride_a: gl.int64, a_scales, pairs_per_row, w_tiles, size, depth,
    scales, stride_scales_expert: gl.int64, stride_scales_row: gl.int64,
    stride_scales_step: gl.int64, row_shift, factors, stride_factors: gl.int64, has_factors,
    bias, stride_bias_expert: gl.int64, stride_bias_row: gl.int64, has_bias,
    listed, slot_pairs, blocks, in_runs, out, stride_out, gated, alpha, beta, limit,
    KIND: gl.constexpr, BLOCK: gl.constexpr, WIDTHS: gl.constexpr, DEPTH: gl.constexpr,
    STAGES: gl.constexpr, FETCHER_REGISTERS: gl.constexpr,
):  # fmt: skip
    """Rows of `a` are whole vectors, and `size` and `depth` are multiples of 16."""
    ROWS: gl.constexpr = WIDTHS[len(WIDTHS) - 1]
    ring = _ring(
        a.dtype.element_ty, w_tiles, scales.dtype.element_ty, BLOCK,
        _part(ROWS, 0), _part(ROWS, 1), DEPTH, STAGES,
    )  # fmt: skip
    await_previous_kernel()
    tiles = gl.load(listed) * blocks
    work = Work(listed, slot_pairs, blocks, tiles, in_runs, gl.cdiv(depth, DEPTH), size, gated)
    activations = a, stride_a // 8 * 8, a_scales, pairs_per_row, depth // 16 * 16
    weights = (
        w_tiles,
        scales,
        stride_scales_expert,
        stride_scales_row,
        stride_scales_step,
        row_shift,
    )
    finish = factors, stride_factors, bias, stride_bias_expert, stride_bias_row, has_bias
    results = out, stride_out, alpha, beta, limit
    if gl.program_id(0) < tiles:
        gl.warp_specialize(
            [
                (_multiply, (ring, work, finish, results, KIND, BLOCK, 0, WIDTHS)),
                (_multiply, (ring, work, finish, results, KIND, BLOCK, 1, WIDTHS)),
                (fetch, (ring, work, activations, weights, KIND)),
            ],
            [4, 4],  # the warps and the registers of all but the first
            [(3 * THREAD_REGISTERS - FETCHER_REGISTERS) // 16 * 8, FETCHER_REGISTERS],
        )
