# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
# ruff: noqa: ANN001, ANN201, ANN202, N803, N806
"""Large products in 128 by 128 blocks on Hopper, in Gluon. The portable kernel gives the same bits.

Each step's sum must be scaled and added in fp32, while the matrix unit would stand idle. So three
groups of warps take turns at that unit, and one more warp fetches their tiles.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

GROUPS, ROWS, COLUMNS = gl.constexpr(3), gl.constexpr(3 * 64), gl.constexpr(128)
STAGES, _BAND = gl.constexpr(4), gl.constexpr(8)
_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # as in 3.6


def described(values: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(values, [rows, 128], gl.NVMMASharedLayout(128, 8))


@gluon.jit
def _corner(tile, m, n):
    down, across = gl.cdiv(m, ROWS), gl.cdiv(n, COLUMNS)
    band, place = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - band, _BAND)
    return (band + place % height) * ROWS, place // height * COLUMNS


@gluon.jit
def _fetch(a_tiles, w_tiles, ring, sizes):
    a_slots, w_slots, full, empty, _ = ring
    m, n, steps, tiles = sizes
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = _corner(tile, m, n)
        for step in range(steps):
            slot, k = count % STAGES, step * 128
            mbarrier.wait(empty.index(slot), count // STAGES & 1 ^ 1)
            landed = full.index(slot)
            mbarrier.expect(landed, (ROWS + COLUMNS) * 128)
            _start_load(w_tiles, [column, k], landed, w_slots.index(slot))
            for group in gl.static_range(GROUPS):
                room = a_slots.index(slot * GROUPS + group)
                _start_load(a_tiles, [row + 64 * group, k], landed, room)
            count += 1


@gluon.jit
def _multiply(ring, sizes, scales, result, GROUP: gl.constexpr):
    a_slots, w_slots, full, empty, turns = ring
    m, n, steps, tiles = sizes
    a_scales, a_scales_row, a_scales_column, w_scales, w_scales_row, w_scales_column = scales
    out, out_row, bias, bias_step, has_bias = result
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [4, 1], [1, 0])
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_row, first_column = _corner(tile, m, n)
        first_row += 64 * GROUP
        row = gl.minimum(first_row + gl.arange(0, 64, gl.SliceLayout(1, SUMS)), m - 1)
        a_place = a_scales + row.to(gl.int64) * a_scales_row
        w_place = w_scales + (first_column // 128).to(gl.int64) * w_scales_row
        a_scale, w_scale = gl.load(a_place), gl.load(w_place)
        total = gl.zeros([64, COLUMNS], gl.float32, SUMS)
        for step in range(steps):
            slot, ahead = count % STAGES, gl.minimum(step + 1, steps - 1).to(gl.int64)
            a, w = a_slots.index(slot * GROUPS + GROUP), w_slots.index(slot).permute((1, 0))
            mbarrier.wait(full.index(slot), count // STAGES & 1)
            mbarrier.wait(turns.index(GROUP), count & 1 ^ (GROUP == 0))
            unused = gl.zeros([64, COLUMNS], gl.float32, SUMS)
            pending = hopper.warpgroup_mma(a, w, unused, use_acc=False, is_async=True)
            mbarrier.arrive(turns.index((GROUP + 1) % GROUPS))
            factor = a_scale * w_scale
            a_scale = gl.load(a_place + ahead * a_scales_column)
            w_scale = gl.load(w_place + ahead * w_scales_column)
            product = hopper.warpgroup_mma_wait(0, deps=[pending])
            mbarrier.arrive(empty.index(slot))
            total += product * factor[:, None]
            count += 1
        if has_bias:
            output = (first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))).to(gl.int64)
            total += gl.load(bias + output * bias_step, output < n, 0).to(gl.float32)[None, :]
        line = (first_row + gl.arange(0, 64, gl.SliceLayout(1, LINES)))[:, None]
        column = (first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LINES)))[None, :]
        places = out + line.to(gl.int64) * out_row + column
        rounded = gl.convert_layout(total.to(out.dtype.element_ty), LINES)
        gl.store(places, rounded, (line < m) & (column < n))


@gluon.jit(
    do_not_specialize=["m", "steps", "tiles", "a_scales_row", "w_scales_row", "has_bias"],
    do_not_specialize_on_alignment=["a_scales", "w_scales", "bias"],
)
def multiply_blocks(
    a_tiles, a_scales, a_scales_row, a_scales_column,
    w_tiles, w_scales, w_scales_row, w_scales_column,
    out, out_row, bias, bias_step, has_bias, m, n, steps, tiles,
):  # fmt: skip
    """Each program takes tiles in turn. A ring of STAGES slots passes their operands on."""
    a_slots = gl.allocate_shared_memory(a_tiles.dtype, [STAGES * GROUPS, 64, 128], a_tiles.layout)
    w_slots = gl.allocate_shared_memory(w_tiles.dtype, [STAGES, COLUMNS, 128], w_tiles.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    turns = gl.allocate_shared_memory(gl.int64, [GROUPS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=GROUPS)
    for group in gl.static_range(GROUPS):
        mbarrier.init(turns.index(group), count=1)
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [],
        gl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    ring, sizes = (a_slots, w_slots, full, empty, turns), (m, n, steps, tiles)
    scales = a_scales, a_scales_row, a_scales_column, w_scales, w_scales_row, w_scales_column
    result = out, out_row, bias, bias_step, has_bias
    gl.warp_specialize(
        [
            (_multiply, (ring, sizes, scales, result, 0)),
            (_multiply, (ring, sizes, scales, result, 1)),
            (_multiply, (ring, sizes, scales, result, 2)),
            (_fetch, (a_tiles, w_tiles, ring, sizes)),
        ],
        [4, 4, 1],  # the warps and the registers of all but the first
        [160, 160, 32],
    )
