# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
"""fp8-group times fp8-block on Hopper, in Gluon.

Each step's sum must be scaled and added in fp32, while the matrix unit would stand idle. So groups
of warps take turns at that unit, or a group has several steps under way.

An instruction has 64 rows. A tile with fewer stacks several steps, its slices, in both operands.
The blocks on the result's diagonal are then the slices' sums, and the rest is thrown away.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from infercts.kernels.gluon_names import reinterpret, store_tile
from infercts.kernels.matmul.hopper_fetch_kernel import (
    LINES,
    corner,
    fetch_scales,
    fetch_values,
    prefetch,
)


@gluon.jit
def _line(slots, index, line, total):
    """A scale for each row of `total`."""
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lines = reinterpret(slots.index(index), gl.float32, [LINES, 64], FLAT)
    return lines.index(line).load(gl.SliceLayout(1, total.type.layout))


@gluon.jit
def _add_stage(total, rings, count, held, line, GROUP: gl.constexpr, OWN: gl.constexpr, T):
    """Adds one slot's steps to the sums of the group's part number OWN."""
    a_slots, w_slots, _, empty = rings[0]
    scale_slots, turns = rings[1][0], rings[2]
    SHARE: gl.constexpr = T.parts // T.groups
    WIDTH: gl.constexpr = T.columns * T.slices
    TAKES_TURNS: gl.constexpr = T.groups > 1 and T.depth == 1
    slot, part = count % T.stages, GROUP * SHARE + OWN
    a = a_slots.index(slot * T.parts + part).reshape([T.depth * 64, 128])
    w = w_slots.index(slot).reshape([T.depth * WIDTH, 128])
    if TAKES_TURNS:
        mbarrier.wait(turns.index(GROUP), (count * SHARE + OWN) & 1 ^ (GROUP == 0))
    pending, factors, unused = (), (), gl.full(total.shape, 0, gl.float32, total.type.layout)
    for i in gl.static_range(T.depth):
        left, right = a.slice(i * 64, 64), w.slice(i * WIDTH, WIDTH).permute((1, 0))
        pending += (hopper.warpgroup_mma(left, right, unused, use_acc=False, is_async=True),)
    if TAKES_TURNS:
        mbarrier.arrive(turns.index((GROUP + 1) % T.groups))
    for i in gl.static_range(T.depth):
        a_scale = _line(scale_slots, held * (T.parts + 1) + part, line + i, total)
        w_scale = _line(scale_slots, held * (T.parts + 1) + T.parts, line + i, total)
        factors += (a_scale * w_scale,)
    for i in gl.static_range(T.depth):
        product = hopper.warpgroup_mma_wait(T.depth - 1 - i, deps=[pending[i]])
        if i == T.depth - 1 and OWN == SHARE - 1:
            mbarrier.arrive(empty.index(slot))
        # As assembly, it stays ahead of the next product, for which no registers are left.
        total = gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, factors[i][:, None], total],
            gl.float32, is_pure=SHARE == 1, pack=1,
        )  # fmt: skip
    return total


@gluon.jit
def _sum_slices(total, T: gl.constexpr):
    down = gl.arange(0, 64, gl.SliceLayout(1, total.type.layout)) // T.rows
    across = gl.arange(0, T.slices * T.columns, gl.SliceLayout(0, total.type.layout)) // T.columns
    diagonal = gl.where(down[:, None] == across[None, :], total, 0.0)
    sums = gl.sum(diagonal.reshape([64, T.slices, T.columns]), 1)
    TOGETHER: gl.constexpr = gl.BlockedLayout([T.slices, 1, 2], [1, 4, 8], [1, 4, 1], [2, 1, 0])
    return gl.sum(gl.convert_layout(sums.reshape([T.slices, T.rows, T.columns]), TOGETHER), 0)


@gluon.jit
def _store(total, result, row, column, m, n, GROUP: gl.constexpr, T: gl.constexpr):
    out, out_row, out_tiles, staged, bias, bias_step, has_bias = result
    if T.slices > 1:
        total = _sum_slices(total, T)
    output = column + gl.arange(0, T.columns, gl.SliceLayout(0, total.type.layout))
    if has_bias:
        total += gl.load(bias + output.to(gl.int64) * bias_step, output < n, 0).to(gl.float32)[
            None, :
        ]
    rounded = total.to(out.dtype.element_ty)
    if T.slices > 1:
        token = (row + gl.arange(0, T.rows, gl.SliceLayout(1, total.type.layout)))[:, None]
        places = out + token.to(gl.int64) * out_row + output[None, :]
        gl.store(places, rounded, (token < m) & (output < n)[None, :])
    else:
        tma.store_wait(0)
        staged.index(GROUP).store(rounded)
        hopper.fence_async_shared()
        store_tile(out_tiles, [row, column], staged.index(GROUP))


@gluon.jit
def _multiply(rings, sizes, result, GROUP: gl.constexpr, T: gl.constexpr):
    _, _, full, _ = rings[0]
    _, scales_full, scales_empty = rings[1]
    m, n, steps, tiles = sizes
    SHARE: gl.constexpr = T.parts // T.groups
    WIDTH: gl.constexpr = T.columns * T.slices
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    count, scales_count = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, T)
        upper = gl.zeros([64, WIDTH], gl.float32, SUMS)
        lower = upper
        for first in range(0, steps, LINES * T.slices):
            held = scales_count % 2
            mbarrier.wait(scales_full.index(held), scales_count // 2 & 1)
            for line in range(0, gl.minimum(gl.cdiv(steps - first, T.slices), LINES), T.depth):
                mbarrier.wait(full.index(count % T.stages), count // T.stages & 1)
                upper = _add_stage(upper, rings, count, held, line, GROUP, 0, T)
                if SHARE == 2:
                    lower = _add_stage(lower, rings, count, held, line, GROUP, 1, T)
                count += 1
            mbarrier.arrive(scales_empty.index(held))
            scales_count += 1
        _store(upper, result, row + 64 * GROUP * SHARE, column, m, n, GROUP, T)
        if SHARE == 2:
            _store(lower, result, row + 64 * GROUP * SHARE + 64, column, m, n, GROUP, T)
    tma.store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(
    do_not_specialize=[
        "a_row", "a_scales", "a_scales_row", "a_scales_column",
        "w_row", "w_scales", "w_scales_row", "w_scales_column",
        "out_row", "bias", "bias_step", "has_bias", "m", "n", "steps", "tiles", "ahead",
    ]
)  # fmt: skip
def multiply_blocks(
    a_tiles, a, a_row, a_scales, a_scales_row, a_scales_column,
    w_tiles, w, w_row, w_scales, w_scales_row, w_scales_column,
    out_tiles, out, out_row, bias, bias_step, has_bias, m, n, steps, tiles, ahead, T: gl.constexpr,
):  # fmt: skip
    """Each program takes tiles in turn. Only the fetching warps wait for the kernel before."""
    sizes = m, n, steps, tiles
    scales = a_scales, a_scales_row, a_scales_column, w_scales, w_scales_row, w_scales_column
    if T.groups == 1:
        prefetch((a, a_row, w, w_row), scales, sizes, ahead, T)
    STEPS: gl.constexpr = T.depth * T.slices
    a_slots = gl.allocate_shared_memory(
        a_tiles.dtype, [T.stages * T.parts, STEPS, 64 // T.slices, 128], a_tiles.layout
    )
    w_slots = gl.allocate_shared_memory(
        w_tiles.dtype, [T.stages, STEPS, T.columns, 128], w_tiles.layout
    )
    scale_slots = gl.allocate_shared_memory(
        gl.float32, [2 * (T.parts + 1), LINES, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    if T.slices == 1:
        staged = gl.allocate_shared_memory(
            out_tiles.dtype, [T.groups, 64, T.columns], out_tiles.layout
        )
        result = out, out_row, out_tiles, staged, bias, bias_step, has_bias
    else:
        result = out, out_row, out, out, bias, bias_step, has_bias
    ring = a_slots, w_slots, _barriers(T.stages, 1), _barriers(T.stages, T.groups)
    scale_ring = scale_slots, _barriers(2, 64), _barriers(2, T.groups)
    rings = ring, scale_ring, _barriers(T.groups, 1)
    # The lists give the warps and the registers of all but the first.
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (rings, sizes, result, 0, T)),
                (fetch_values, (a_tiles, w_tiles, ring, sizes, T)),
                (fetch_scales, (scales, scale_ring, sizes, T)),
            ],
            [1, 2], [56, 56],
        )  # fmt: skip
    elif T.groups == 2:
        gl.warp_specialize(
            [
                (_multiply, (rings, sizes, result, 0, T)),
                (_multiply, (rings, sizes, result, 1, T)),
                (fetch_values, (a_tiles, w_tiles, ring, sizes, T)),
                (fetch_scales, (scales, scale_ring, sizes, T)),
            ],
            [4, 1, 2], [232, 40, 40],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (rings, sizes, result, 0, T)),
                (_multiply, (rings, sizes, result, 1, T)),
                (_multiply, (rings, sizes, result, 2, T)),
                (fetch_values, (a_tiles, w_tiles, ring, sizes, T)),
                (fetch_scales, (scales, scale_ring, sizes, T)),
            ],
            [4, 4, 1, 2], [152, 152, 56, 56],
        )  # fmt: skip
