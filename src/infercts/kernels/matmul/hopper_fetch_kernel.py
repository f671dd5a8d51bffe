# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
"""The two warps that feed Hopper's product in blocks: one with values, and one with scales.

Each fills a ring of slots in shared memory, which has a `full` and an `empty` barrier for each.
A step is 128 columns of K, and a part is the 64 rows of one matrix instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infercts.kernels.gluon_names import load_tile, start_copy
from infercts.kernels.hopper import fetch_into_cache, prefetch_runs

LINES = gl.constexpr(8)  # in a slot of scales. A line serves one instruction's rows.


@gluon.jit
def corner(tile, m, n, T: gl.constexpr):
    """Two rows of tiles run together, and share the weights in L2."""
    pair = 2 * gl.cdiv(n, T.columns)
    band = tile // pair
    row, place = band * 2 * T.rows, tile - band * pair
    is_double = (row + T.rows < m).to(gl.int32)
    return row + (place & is_double) * T.rows, (place >> is_double) * T.columns


@gluon.jit
def await_previous_kernel():
    CODE: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch(values, scales, sizes, ahead, T: gl.constexpr):
    """Into L2, while the kernel before still runs. Each row of weights gives `ahead` bytes."""
    a, a_row, w, w_row = values
    a_scales, a_scales_row, a_scales_column, w_scales, w_scales_row, w_scales_column = scales
    m, n, steps, _ = sizes
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    step, token = gl.minimum(thread, steps - 1).to(gl.int64), gl.program_id(0).to(gl.int64)
    if token < m:
        fetch_into_cache(a_scales + token * a_scales_row + step * a_scales_column, True)
        fetch_into_cache(a + token * a_row + step * 128, True)
    row, column = corner(gl.program_id(0), m, n, T)
    if row == 0:
        block, output = (column // 128).to(gl.int64), (column + thread).to(gl.int64)
        fetch_into_cache(w_scales + block * w_scales_row + step * w_scales_column, True)
        prefetch_runs(w + output * w_row, gl.where((thread < T.columns) & (output < n), ahead, 0))


@gluon.jit
def fetch_values(a_tiles, w_tiles, ring, sizes, T: gl.constexpr):
    a_slots, w_slots, full, empty = ring
    m, n, steps, tiles = sizes
    count = 0
    row, column = corner(gl.program_id(0), m, n, T)
    await_previous_kernel()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        for step in range(0, steps, T.depth * T.slices):
            slot = count % T.stages
            mbarrier.wait(empty.index(slot), count // T.stages & 1 ^ 1)
            landed = full.index(slot)
            mbarrier.expect(landed, (T.rows + T.columns) * 128 * T.depth * T.slices)
            load_tile(w_tiles, [step, column, 0], landed, w_slots.index(slot))
            for part in gl.static_range(T.parts):
                room = a_slots.index(slot * T.parts + part)
                load_tile(a_tiles, [step, row + 64 * part, 0], landed, room)
            count += 1
        row, column = corner(gl.minimum(tile + gl.num_programs(0), tiles - 1), m, n, T)


@gluon.jit
def fetch_scales(scales, ring, sizes, T: gl.constexpr):
    """A slot has LINES lines for each part, and as many for the weights' scales of the same steps.

    Past the matrices' edges the values are 0, so any scale will do.
    """
    slots, full, empty = ring
    m, n, steps, tiles = sizes
    a_scales, a_scales_row, a_scales_column, w_scales, w_scales_row, w_scales_column = scales
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 2], [1, 0])
    HEIGHT: gl.constexpr = 64 // T.slices
    place = gl.arange(0, 64, gl.SliceLayout(0, LANES))[None, :]
    offset = gl.arange(0, LINES, gl.SliceLayout(1, LANES))[:, None] * T.slices + place // HEIGHT
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, T)
        block = w_scales + (column // 128).to(gl.int64) * w_scales_row
        if count == 0:
            await_previous_kernel()
        for first in range(0, steps, LINES * T.slices):
            slot = count & 1
            mbarrier.wait(empty.index(slot), count >> 1 & 1 ^ 1)
            step = gl.minimum(first + offset, steps - 1).to(gl.int64)
            for part in range(gl.minimum(gl.cdiv(m - row, 64), T.parts)):
                token = gl.minimum(row + 64 * part + place % HEIGHT, m - 1).to(gl.int64)
                places = a_scales + token * a_scales_row + step * a_scales_column
                start_copy(slots.index(slot * (T.parts + 1) + part), places)
            start_copy(slots.index(slot * (T.parts + 1) + T.parts), block + step * w_scales_column)
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
