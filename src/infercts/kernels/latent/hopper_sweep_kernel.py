# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
"""The twin of sweep_kernel.py for blocks of 64 rows on Hopper, in Gluon.

Three groups of warps work on different tiles at once. Four warps fetch a tile into one of two
buffers, four score it, and eight multiply its weights by its values, which frees the buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infercts.kernels.gluon_names import barrier, start_copy
from infercts.kernels.latent import dense_kernel, sparse_kernel
from infercts.kernels.latent.softmax_kernel import VALUE_SIZE, weigh

_SIZE = gl.constexpr(64)  # the rows of a block, the keys of a tile, and the columns of a slab
_QUERIES = gl.constexpr(2)  # the buffer after the two of the keys
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_TOTALS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_TO_FP16 = gl.constexpr("cvt.rn.f16x2.e4m3x2 $0, $1;")  # a pair at a time
_PREFETCH = gl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
)

attend_dense = gluon.jit(dense_kernel.attend_dense.fn, do_not_specialize=dense_kernel.UNSPECIALISED)
attend_sparse = gluon.jit(
    sparse_kernel.attend_sparse.fn, do_not_specialize=sparse_kernel.UNSPECIALISED
)


@gluon.jit
def indices(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _cells(rows, COLUMNS: gl.constexpr):
    """Triton does not know the alignment of what a group of warps was given."""
    offs = gl.arange(0, COLUMNS, gl.SliceLayout(0, rows.type.layout.parent))
    return gl.multiple_of(rows[:, None] + offs[None, :], [16, 16])


@gluon.jit
def _copy_rows(ring, buffer, rows, mask, SLABS: gl.constexpr):
    """Of 16-bit values. Masked rows become 0. The barrier opens once all have landed."""
    main, tail, landed = ring[0].index(buffer), ring[1].index(buffer), ring[3].index(buffer)
    lines: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    rows = gl.convert_layout(rows, gl.SliceLayout(1, lines))
    mask = gl.convert_layout(mask, gl.SliceLayout(1, lines))[:, None]
    start_copy(main, _cells(rows, VALUE_SIZE), mask)
    if SLABS > 8:
        start_copy(tail, _cells(rows + VALUE_SIZE, _SIZE), mask)
    async_copy.mbarrier_arrive(landed)
    _signal(landed)


@gluon.jit
def _opaque(number):
    """The number itself. Else LLVM hoists terms of a key's position so far that they spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, True, 1)


@gluon.jit
def _signal(opened):
    """Once all the group's warps are here."""
    barrier()
    mbarrier.arrive(opened)


@gluon.jit
def _load_slabs(places, exists, SLABS: gl.constexpr, FORMAT: gl.constexpr):
    """For each slab of 64 columns, its values and the word that holds their scale.

    The values are 32-bit words, since narrower ones would be unpacked early, and spill.
    """
    rows, scales = places[0].to(gl.pointer_type(gl.uint32)), places[1]
    slabs = ()
    for slab in gl.static_range(SLABS):
        if FORMAT == "v4" and slab == 7:
            cells, scale = _cells(rows + 448 // 4, 32), 0
        elif FORMAT == "v32" and slab == 8:
            cells, scale = _cells(rows + 528 // 4, 32), 0
        else:
            cells, scale = _cells(rows + slab * 16, 16), 0
            if FORMAT != "plain":
                scale = gl.load(scales + slab // (4 if FORMAT == "v4" else 2), exists, 0)
        slabs += ((gl.load(cells, exists[:, None], 0), scale),)
    return slabs


@gluon.jit
def _halves(words):
    pairs = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    return pairs.reshape(_SIZE, 2 * words.shape[1])


@gluon.jit
def _store_slabs(main, tail, slabs, FORMAT: gl.constexpr):
    for slab in gl.static_range(len(slabs)):
        words, scale = slabs[slab]
        values = _halves(words)
        if values.shape[1] == _SIZE:
            values = values.to(main.dtype, bitcast=True)
        else:
            pairs = gl.inline_asm_elementwise(_TO_FP16, "=r,h", [values], gl.uint32, True, pack=1)
            values = _halves(pairs).to(gl.float16, bitcast=True).to(gl.float32)
            if FORMAT == "v4":
                scale = ((scale >> slab % 4 * 8 & 0xFF) << 23).to(gl.float32, bitcast=True)
            if FORMAT != "plain":
                values *= gl.convert_layout(scale, gl.SliceLayout(1, values.type.layout))[:, None]
        if slab < 8:
            main.slice(slab * _SIZE, _SIZE, 1).store(values.to(main.dtype))
        else:
            tail.store(values.to(main.dtype))
        barrier()  # or ptxas widens every slab at once, and spills


@gluon.jit
def _copy_keys(
    ring, source, first_tile, tiles, LOCATE: gl.constexpr, FORMAT: gl.constexpr, SLABS: gl.constexpr
):
    _, _, existing, _, free = ring
    lines: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    offs_key = gl.arange(0, _SIZE, gl.SliceLayout(1, lines))
    for step in range(tiles):
        places, exists = LOCATE(source, first_tile + step, offs_key, FORMAT)
        mbarrier.wait(free.index(step % 2), step // 2 & 1 ^ 1)
        existing.index(step % 2).store(exists.to(gl.int32))
        _copy_rows(ring, step % 2, places[0], exists, SLABS)


@gluon.jit
def _prefetch(rows, is_wanted):
    """The five lines in which an 8-bit key lies, into L2."""
    lines: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    line = gl.arange(0, 8, gl.SliceLayout(0, lines))[None, :]
    places = gl.convert_layout(rows.to(gl.int64), gl.SliceLayout(1, lines))[:, None] + 128 * line
    mask = gl.convert_layout(is_wanted, gl.SliceLayout(1, lines))[:, None] & (line < 5)
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [places, mask.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _widen_keys(
    ring, source, first_tile, tiles, LOCATE: gl.constexpr, FORMAT: gl.constexpr, SLABS: gl.constexpr
):
    """A tile waits in registers. The next is on its way into L2."""
    mains, tails, existing, landed, free = ring
    lines: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    offs_key = gl.arange(0, _SIZE, gl.SliceLayout(1, lines))
    places, exists = LOCATE(source, first_tile, offs_key, FORMAT)
    rows, scales = places
    for step in range(tiles):
        buffer = step % 2
        ahead, will_exist = LOCATE(source, _opaque(first_tile + step + 1), offs_key, FORMAT)
        slabs = _load_slabs((rows, scales), exists, SLABS, FORMAT)
        _prefetch(ahead[0], will_exist & (step + 1 < tiles))
        mbarrier.wait(free.index(buffer), step // 2 & 1 ^ 1)
        existing.index(buffer).store(exists.to(gl.int32))
        _store_slabs(mains.index(buffer), tails.index(buffer), slabs, FORMAT)
        _signal(landed.index(buffer))
        rows, scales, exists = ahead[0], ahead[1], will_exist


@gluon.jit
def _score(ring, board, source, first_tile, tiles, scale, HIDE: gl.constexpr, SLABS: gl.constexpr):
    mains, tails, existing, landed, free = ring
    weights, decays, maxima, exp_sums, weighed = board
    by_row: gl.constexpr = gl.SliceLayout(1, _SCORES)
    by_key: gl.constexpr = gl.SliceLayout(0, _SCORES)
    offs_row, offs_key = gl.arange(0, _SIZE, by_row), gl.arange(0, _SIZE, by_key)
    maximum = gl.full([_SIZE], float("-inf"), gl.float32, by_row)
    exp_sum = gl.full([_SIZE], 0, gl.float32, by_row)
    mbarrier.wait(landed.index(_QUERIES), 0)
    for step in range(tiles):
        # The shift gives 0. Without it the queries' descriptors are hoisted, and spill.
        buffer, queries = step % 2, _QUERIES + (step >> 30)
        mbarrier.wait(landed.index(buffer), step // 2 & 1)
        hopper.fence_async_shared()
        score = gl.full([_SIZE, _SIZE], 0, gl.float32, _SCORES)
        keys = mains.index(buffer).permute((1, 0))
        score = hopper.warpgroup_mma(
            mains.index(queries), keys, score, use_acc=False, is_async=True
        )
        if SLABS > 8:
            keys = tails.index(buffer).permute((1, 0))
            score = hopper.warpgroup_mma(tails.index(queries), keys, score, is_async=True)
        exists = existing.index(buffer).load(by_key) != 0
        score = hopper.warpgroup_mma_wait(0, [score]) * scale
        score = HIDE(score, source, _opaque(first_tile + step), offs_row, offs_key, exists)
        weight, decay, maximum = weigh(score, maximum)
        exp_sum = exp_sum * decay + gl.sum(weight, 1)
        mbarrier.wait(free.index(1 - buffer), (step + 1) // 2 & 1 ^ 1)  # the last weights are used
        weights.store(weight.to(weights.dtype))
        decays.store(decay)
        hopper.fence_async_shared()
        _signal(weighed)
    maxima.store(maximum)
    exp_sums.store(exp_sum)


@gluon.jit
def _add_values(ring, board, q_rows, mask_row, tiles, SLABS: gl.constexpr):
    mains, _, _, _, free = ring
    weights, decays, _, _, weighed = board
    _copy_rows(ring, _QUERIES, q_rows, mask_row, SLABS)
    total = gl.full([_SIZE, VALUE_SIZE], 0, gl.float32, _TOTALS)
    for step in range(tiles):
        mbarrier.wait(weighed, step & 1)
        total *= decays.load(gl.SliceLayout(1, _TOTALS))[:, None]
        total = hopper.warpgroup_mma(weights, mains.index(step % 2), total)
        _signal(free.index(step % 2))
    return (total,)


@gluon.jit
def sweep(
    q_rows, stride_q, mask_row, source, first_tile, end_tile, scale,
    LOCATE: gl.constexpr, HIDE: gl.constexpr, FORMAT: gl.constexpr,
    KEYS: gl.constexpr, EDGES: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = q_rows.dtype.element_ty
    SLABS: gl.constexpr = EDGES[len(EDGES) - 1] // _SIZE
    IS_WIDE: gl.constexpr = LOCATE(source, 0, indices(KEYS), FORMAT)[0][0].dtype == q_rows.dtype
    mains = gl.allocate_shared_memory(dtype, [3, _SIZE, VALUE_SIZE], _SWIZZLED)
    tails = gl.allocate_shared_memory(dtype, [3, _SIZE, _SIZE], _SWIZZLED)
    weights = gl.allocate_shared_memory(dtype, [_SIZE, _SIZE], _SWIZZLED)
    existing = gl.allocate_shared_memory(gl.int32, [2, _SIZE], _FLAT)
    decays = gl.allocate_shared_memory(gl.float32, [_SIZE], _FLAT)
    maxima = gl.allocate_shared_memory(gl.float32, [_SIZE], _FLAT)
    exp_sums = gl.allocate_shared_memory(gl.float32, [_SIZE], _FLAT)
    landed = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(3):
        mbarrier.init(landed.index(i), count=1)
        mbarrier.init(free.index(i), count=1)

    ring = mains, tails, existing, landed, free
    board = weights, decays, maxima, exp_sums, free.index(2)
    tiles = end_tile - first_tile
    (total,) = gl.warp_specialize(
        [
            (_add_values, (ring, board, q_rows, mask_row, tiles, SLABS)),
            (_score, (ring, board, source, first_tile, tiles, scale, HIDE, SLABS)),
            (
                _copy_keys if IS_WIDE else _widen_keys,
                (ring, source, first_tile, tiles, LOCATE, FORMAT, SLABS),
            ),
        ],
        [4, 4],  # the warps and the registers of all but the first
        [96, 64] if IS_WIDE else [72, 120],
    )
    for i in gl.static_range(3):
        mbarrier.invalidate(landed.index(i))
        mbarrier.invalidate(free.index(i))
    return maxima.load(q_rows.type.layout), exp_sums.load(q_rows.type.layout), total


@gluon.jit
def store(rows, stride, mask, total, factor, EDGES: gl.constexpr):
    EACH: gl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth
    lines: gl.constexpr = gl.BlockedLayout([1, EACH], [4, 8], [8, 1], [1, 0])
    total *= gl.convert_layout(factor, gl.SliceLayout(1, _TOTALS))[:, None]
    total = gl.convert_layout(total.to(rows.dtype.element_ty), lines)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, lines))
    mask = gl.convert_layout(mask, gl.SliceLayout(1, lines))
    gl.store(_cells(rows, VALUE_SIZE), total, mask[:, None])
