# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The twin of sweep_kernel.py for large blocks on Hopper, in Gluon.

Triton waits for each product before it goes on. Here the matrix unit multiplies the last tile's
weights by its values while this tile's softmax is computed. So a buffer holds one tile's keys and
the values of the tile before it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from infercts.kernels.attention import attend_kernel
from infercts.kernels.attention import block_kernel as blocks
from infercts.kernels.attention.softmax_kernel import weigh
from infercts.kernels.attention.tiles import BUFFERS, SLAB

_BUFFERS, _SLAB = gl.constexpr(BUFFERS), gl.constexpr(SLAB)
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# The second names are those of Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

attend = gluon.jit(attend_kernel.attend.fn, do_not_specialize=attend_kernel.UNSPECIALISED)


@gluon.jit
def indices(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _fetch(buffers, buffer, caches, part, offs_key, pages,
           PAGE: gl.constexpr, K_SIZE: gl.constexpr, V_SIZE: gl.constexpr):  # fmt: skip
    """Starts to copy the keys `offs_key`, and the values before them. Looks up the next pages."""
    k_buffers, v_buffers = buffers
    k_page, v_page = pages
    KEYS: gl.constexpr = offs_key.shape[0]
    by_column: gl.constexpr = gl.SliceLayout(0, offs_key.type.layout.parent)
    SLABS: gl.constexpr = k_buffers.shape[0] // v_buffers.shape[0]
    for slab in gl.static_range(SLABS):
        offs_dim = slab * _SLAB + gl.arange(0, _SLAB, by_column)
        places, mask = blocks.locate_keys(caches[0], part, k_page, offs_key, offs_dim, PAGE, K_SIZE)
        _copy(k_buffers.index(buffer * SLABS + slab), places, mask)
    offs_v = gl.arange(0, v_buffers.shape[2], by_column)
    places, mask = blocks.locate_keys(
        caches[1], part, v_page, offs_key - KEYS, offs_v, PAGE, V_SIZE
    )
    _copy(v_buffers.index(buffer), places, mask)
    async_copy.commit_group()
    return blocks.load_pages(part, offs_key + KEYS, PAGE), k_page


@gluon.jit
def _await_copies(PENDING: gl.constexpr):
    async_copy.wait_group(PENDING)
    hopper.fence_async_shared()
    _barrier()


@gluon.jit
def _finish(exp_sum):
    """Does nothing, but only once the sums are known. Else ptxas moves the next wait above them."""
    never: gl.constexpr = "{ .reg .pred p; setp.lt.f32 p, $1, 0.0; @p nanosleep.u32 0; }"
    gl.inline_asm_elementwise(never, "=r,f", [exp_sum], gl.int32, is_pure=False, pack=1)


@gluon.jit
def sweep(
    queries, k_cache, v_cache, block, part, inner, reach, scoring, dtype: gl.constexpr,
    PAGE: gl.constexpr, K_SIZE: gl.constexpr, V_SIZE: gl.constexpr,
    ROWS: gl.constexpr, KEYS: gl.constexpr, K_MAIN: gl.constexpr, K_TAIL: gl.constexpr,
    V_WIDTH: gl.constexpr, PAIRS: gl.constexpr, HOPPER: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    SLABS: gl.constexpr = (K_SIZE + _SLAB - 1) // _SLAB
    copied: gl.constexpr = gl.BlockedLayout([KEYS // WARPS // 4, 8], [4, 8], [WARPS, 1], [1, 0])
    stored: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, KEYS, 16])
    totals: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, V_WIDTH, 16])
    weights: gl.constexpr = gl.DotOperandLayout(0, totals, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, scores)
    q_slabs = gl.allocate_shared_memory(dtype, [SLABS, ROWS, _SLAB], _SHARED)
    k_buffers = gl.allocate_shared_memory(dtype, [_BUFFERS * SLABS, KEYS, _SLAB], _SHARED)
    v_buffers = gl.allocate_shared_memory(dtype, [_BUFFERS, KEYS, V_WIDTH], _SHARED)
    buffers, caches = (k_buffers, v_buffers), (k_cache, v_cache)

    first_tile = part[2] // KEYS
    tiles = gl.maximum(gl.cdiv(part[3], KEYS) - first_tile, 0)
    offs_copy = first_tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, copied))
    page = blocks.load_pages(part, offs_copy, PAGE)
    offs_row = gl.arange(0, ROWS, gl.SliceLayout(1, stored))
    q = ()
    for slab in gl.static_range(SLABS):
        offs_dim = slab * _SLAB + gl.arange(0, _SLAB, gl.SliceLayout(0, stored))
        q += (blocks.load_queries(queries, block, offs_row, offs_dim, K_SIZE),)  # type: ignore[assignment]
    pages = page, page  # the values before the first tile are zeros
    for early in gl.static_range(_BUFFERS - 1):
        offs_key = offs_copy + early * KEYS
        pages = _fetch(buffers, early, caches, part, offs_key, pages, PAGE, K_SIZE, V_SIZE)
    for slab in gl.static_range(SLABS):
        q_slabs.index(slab).store(q[slab])

    first_seen, last_seen = blocks.seen_by(block, gl.arange(0, ROWS, by_row), reach)
    maximum = gl.full([ROWS], float("-inf"), gl.float32, by_row)
    exp_sum = gl.full([ROWS], 0, gl.float32, by_row)
    total = gl.full([ROWS, V_WIDTH], 0, gl.float32, totals)
    weight = gl.full([ROWS, KEYS], 0, dtype, weights)
    for step in range(tiles):
        tile, ahead = first_tile + step, step + _BUFFERS - 1
        buffer, free = step % _BUFFERS, ahead % _BUFFERS
        _await_copies(_BUFFERS - 2)
        offs_key = offs_copy + ahead * KEYS
        pages = _fetch(buffers, free, caches, part, offs_key, pages, PAGE, K_SIZE, V_SIZE)
        score = gl.full([ROWS, KEYS], 0, gl.float32, scores)
        for slab in gl.static_range(SLABS):
            k = k_buffers.index(buffer * SLABS + slab).permute((1, 0))
            score = hopper.warpgroup_mma(
                q_slabs.index(slab), k, score, use_acc=slab > 0, is_async=True
            )
        summing = hopper.warpgroup_mma(weight, v_buffers.index(buffer), total, is_async=True)
        fresh, decay, maximum, exp_sum = weigh(
            hopper.warpgroup_mma_wait(1, [score]), maximum, exp_sum, scoring,
            tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, scores)),
            first_seen, last_seen, (tile >= inner[0]) & (tile < inner[1]),
        )  # fmt: skip
        _finish(exp_sum)
        total, _ = hopper.warpgroup_mma_wait(0, [summing, weight])
        total *= gl.convert_layout(decay, gl.SliceLayout(1, totals))[:, None]
        weight = gl.convert_layout(fresh.to(dtype), weights)
    _await_copies(0)
    total = hopper.warpgroup_mma(weight, v_buffers.index(tiles % _BUFFERS), total)
    return (
        gl.convert_layout(total, stored),
        gl.convert_layout(maximum, gl.SliceLayout(1, stored)),
        gl.convert_layout(exp_sum, gl.SliceLayout(1, stored)),
        offs_row,
        gl.arange(0, V_WIDTH, gl.SliceLayout(0, stored)),
    )
