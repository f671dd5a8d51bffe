# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""On Hopper, the warpgroup that finds a program's blocks and copies their queries, keys and values.

With each block's queries it posts a message that describes the block. It runs ahead of the
warpgroups that multiply, into the next block and the next job.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from infercts.kernels.attention import block_kernel as blocks
from infercts.kernels.attention import hopper_ring_kernel as rings
from infercts.kernels.attention.attend_kernel import walk
from infercts.kernels.attention.hopper_ring_kernel import BY_ROW, WARPGROUP_ROWS
from infercts.kernels.attention.sweep_kernel import widen
from infercts.kernels.gluon_names import barrier, start_copy


@gluon.jit
def _indices(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([max(COUNT // 128, 1)], [32], [4], [0]))


@gluon.jit
def _copy_tile(buffers, first, cache, part, page, offs_key, PAGE: gl.constexpr, SIZE: gl.constexpr,
               PIECES: gl.constexpr):  # fmt: skip
    WIDTH: gl.constexpr = buffers.shape[2]
    by_column: gl.constexpr = gl.SliceLayout(0, offs_key.type.layout.parent)
    for piece in gl.static_range(PIECES):
        offs_dim = piece * WIDTH + gl.arange(0, WIDTH, by_column)
        places, mask = blocks.locate_keys(cache, part, page, offs_key, offs_dim, PAGE, SIZE)
        start_copy(buffers.index(first + piece), places, mask)


@gluon.jit
def _new_stage(ring, cache, part, page, offs_key, PAGE: gl.constexpr, SIZE: gl.constexpr):
    """A buffer in which one fp8 tile waits to be widened. The first is on its way there."""
    PIECES: gl.constexpr = ring[0].shape[0] // ring[1].shape[0]
    stage = gl.allocate_shared_memory(
        cache[0].dtype.element_ty, [PIECES, ring[0].shape[1], ring[0].shape[2]],
        gl.SwizzledSharedLayout(16, 1, 1, [1, 0]),
    )  # fmt: skip
    _copy_tile(stage, 0, cache, part, page, offs_key, PAGE, SIZE, PIECES)
    async_copy.commit_group()
    return stage


@gluon.jit
def _fetch_tile(ring, count, stage, cache, part, page, offs_key, PAGE: gl.constexpr,
                SIZE: gl.constexpr):  # fmt: skip
    """Fills a slot with the keys `offs_key`, or with the staged keys while it stages those."""
    PIECES: gl.constexpr = ring[0].shape[0] // ring[1].shape[0]
    if stage is None:
        rings.await_freed(ring, count)
        slot = rings.slot_of(ring[1], count)
        _copy_tile(ring[0], slot * PIECES, cache, part, page, offs_key, PAGE, SIZE, PIECES)
        async_copy.mbarrier_arrive(ring[1].index(slot), increment_count=False)
    else:
        LANES: gl.constexpr = min(stage.shape[2] // 8, 16)
        by_row: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
        async_copy.wait_group(1)  # the later group is for the other cache's stage
        barrier()
        codes = ()
        for piece in gl.static_range(PIECES):
            codes += (stage.index(piece).load(by_row),)  # type: ignore[assignment]
        barrier()
        _copy_tile(stage, 0, cache, part, page, offs_key, PAGE, SIZE, PIECES)
        async_copy.commit_group()
        rings.await_freed(ring, count)
        for piece in gl.static_range(PIECES):
            rings.piece_of(ring, count, piece).store(widen(codes[piece], ring[0].dtype, True))
        hopper.fence_async_shared()
        rings.mark_filled(ring, count)


@gluon.jit
def _fetch_queries(q_ring, posted, queries, block, ROWS: gl.constexpr, K_SIZE: gl.constexpr):
    buffers, filled, _ = q_ring
    WIDTH: gl.constexpr = buffers.shape[2]
    PIECES: gl.constexpr = (K_SIZE + WIDTH - 1) // WIDTH
    for reader in range(gl.cdiv(gl.minimum(blocks.rows_left(block), ROWS), WARPGROUP_ROWS)):
        offs_row = reader * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, BY_ROW))
        for piece in gl.static_range(PIECES):
            offs_dim = piece * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, BY_ROW))
            places, mask = blocks.locate_queries(queries, block, offs_row, offs_dim, K_SIZE)
            buffer = rings.piece_of(q_ring, posted, reader * PIECES + piece)
            if queries[0].dtype.element_ty == buffers.dtype:
                start_copy(buffer, places, mask)
            else:
                buffer.store(gl.load(places, mask, other=0.0).to(buffers.dtype))
                hopper.fence_async_shared()
    async_copy.mbarrier_arrive(filled.index(rings.slot_of(filled, posted)))


@gluon.jit
def _post(q_ring, mailbox, posted, fields):
    at = _indices(mailbox.shape[1])
    message = at * 0
    for field in gl.static_range(len(fields)):
        message = gl.where(at == field, gl.cast(fields[field], gl.int32), message)
    mailbox.index(rings.slot_of(mailbox, posted)).store(message)
    rings.mark_filled(q_ring, posted)


@gluon.jit
def _fetch_block(state, block, part, inner, destination, shared, queries, k_cache, v_cache,
                 PAGE: gl.constexpr, K_SIZE: gl.constexpr, V_SIZE: gl.constexpr,
                 ROWS: gl.constexpr, KEYS: gl.constexpr):  # fmt: skip
    q_ring, k_ring, v_ring, mailbox = shared
    posted, count = state
    keys, values = blocks.head_of(k_cache, block), blocks.head_of(v_cache, block)
    IS_FP8: gl.constexpr = keys[0].dtype.element_ty != k_ring[0].dtype
    # A thread's keys are neighbours, so that it looks up one page for all.
    LANES: gl.constexpr = 4 if IS_FP8 and min(k_ring[0].shape[2], v_ring[0].shape[2]) == 64 else 8
    copied: gl.constexpr = gl.BlockedLayout(
        [KEYS * LANES // 128, 16 if IS_FP8 else 8], [32 // LANES, LANES], [4, 1], [1, 0]
    )
    offs = gl.arange(0, KEYS, gl.SliceLayout(1, copied))
    # A part with no keys gets one tile of zeros, all of which is masked.
    first_tile, end_tile = part[2] // KEYS, gl.maximum(gl.cdiv(part[3], KEYS), 1)
    end_inner = gl.where(part[3] > 0, inner[1], 0)
    page = blocks.load_pages(part, first_tile * KEYS + offs, PAGE)
    if IS_FP8:
        next_page = blocks.load_pages(part, (first_tile + 1) * KEYS + offs, PAGE)
        k_stage = _new_stage(k_ring, keys, part, page, first_tile * KEYS + offs, PAGE, K_SIZE)
        v_stage = _new_stage(v_ring, values, part, page, first_tile * KEYS + offs, PAGE, V_SIZE)
        page, offs = next_page, offs + KEYS
    else:
        k_stage: gl.constexpr = None  # type: ignore[no-redef]
        v_stage: gl.constexpr = None  # type: ignore[no-redef]
    for tile in tl.range(first_tile, end_tile, disable_licm=True):
        offs_key = tile * KEYS + offs
        next_page = blocks.load_pages(part, offs_key + KEYS, PAGE)
        _fetch_tile(k_ring, count, k_stage, keys, part, page, offs_key, PAGE, K_SIZE)
        if tile == first_tile:
            rings.await_freed(q_ring, posted)
            _fetch_queries(q_ring, posted, queries, block, ROWS, K_SIZE)
            _post(q_ring, mailbox, posted, (
                first_tile, end_tile, part[3], inner[0], end_inner,
                block[0], block[1], block[2], block[3], block[5],
                destination[0], destination[1], destination[2],
            ))  # fmt: skip
        _fetch_tile(v_ring, count, v_stage, values, part, page, offs_key, PAGE, V_SIZE)
        page, count = next_page, count + 1
    if IS_FP8:  # the stages' memory may have other uses, once the last copies have landed
        async_copy.wait_group(0)
        barrier()
        k_stage._keep_alive()
        v_stage._keep_alive()
    return posted + 1, count


@gluon.jit
def fetch(
    shared, queries, k_cache, v_cache, lengths, tables, split, tickets, group, reach,
    PAGE: gl.constexpr, K_SIZE: gl.constexpr, V_SIZE: gl.constexpr, ROWS: gl.constexpr,
    KEYS: gl.constexpr, REQUESTS: gl.constexpr, BLOCKS: gl.constexpr,
):  # fmt: skip
    """Where jobs outnumber programs, a program that has fetched one draws a ticket for the next."""
    state = gl.to_tensor(0), gl.to_tensor(0)
    job, jobs, programs = gl.program_id(0), split[0], gl.num_programs(0)
    while tl.condition(job < jobs, disable_licm=True):
        state = walk(
            job, state, _fetch_block,
            (shared, queries, k_cache, v_cache, PAGE, K_SIZE, V_SIZE, ROWS, KEYS),
            _indices, lengths, tables, split, group, reach, ROWS, KEYS, REQUESTS, BLOCKS,
        )  # fmt: skip
        ticket = 0
        if programs < jobs:
            ticket = gl.atomic_add(tickets, 1, sem="relaxed")
            if ticket == jobs - 1:  # one is drawn after each job, so this is the last
                gl.store(tickets, 0)
        job = programs + ticket
    rings.await_freed(shared[0], state[0])
    _post(shared[0], shared[3], state[0], (0,))  # a block with no tiles ends the readers
