# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Rings of buffers in Hopper's shared memory, which one warpgroup fills and others read.

A ring holds its buffers, and two barriers for each slot: `filled` and `freed`. A slot may have
several buffers, its pieces. Both sides count the slots that they have used since the launch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infercts.kernels.gluon_names import barrier

WARPGROUP_ROWS = gl.constexpr(64)
BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit
def allocate(dtype: gl.constexpr, SLOTS: gl.constexpr, PIECES: gl.constexpr, ROWS: gl.constexpr,
             WIDTH: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):  # fmt: skip
    buffers = gl.allocate_shared_memory(dtype, [SLOTS * PIECES, ROWS, WIDTH], _SWIZZLED)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), WRITERS)
        mbarrier.init(freed.index(slot), READERS)
    return buffers, filled, freed


@gluon.jit
def slot_of(slots, count):
    return (count.to(gl.uint32) % slots.shape[0]).to(gl.int32)


@gluon.jit
def piece_of(ring, count, piece):
    buffers, filled, _ = ring
    return buffers.index(slot_of(filled, count) * (buffers.shape[0] // filled.shape[0]) + piece)


@gluon.jit
def _await(barriers, count, LAPS_BEFORE: gl.constexpr):
    lap = (count.to(gl.uint32) // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(slot_of(barriers, count)), (lap - LAPS_BEFORE) & 1)


@gluon.jit
def await_filled(ring, count):
    _await(ring[1], count, 0)


@gluon.jit
def await_freed(ring, count):
    _await(ring[2], count, 1)


@gluon.jit
def mark_filled(ring, count):
    barrier()  # one thread arrives for its warpgroup
    mbarrier.arrive(ring[1].index(slot_of(ring[1], count)))


@gluon.jit
def mark_freed(ring, count):
    barrier()
    mbarrier.arrive(ring[2].index(slot_of(ring[2], count)))
