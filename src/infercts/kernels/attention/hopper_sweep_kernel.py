# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The twin of sweep_kernel.py for large blocks on Hopper, in Gluon.

One warpgroup only copies (hopper_fetch_kernel.py). Each of the others, the readers, multiplies 64
rows of every block. While one reader computes its softmax, another has the matrix unit.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from infercts.kernels.attention import attend_kernel
from infercts.kernels.attention import block_kernel as blocks
from infercts.kernels.attention import hopper_ring_kernel as rings
from infercts.kernels.attention.attend_kernel import store_results, store_rows
from infercts.kernels.attention.hopper_fetch_kernel import fetch
from infercts.kernels.attention.hopper_ring_kernel import BY_ROW, WARPGROUP_ROWS
from infercts.kernels.attention.softmax_kernel import weigh
from infercts.kernels.attention.tiles import SLAB

_SLAB = gl.constexpr(SLAB)
_FIELDS, _MESSAGE_WORDS = gl.constexpr(13), gl.constexpr(32)

attend = gluon.jit(attend_kernel.attend.fn, do_not_specialize=attend_kernel.UNSPECIALISED)


@gluon.jit
def _receive(q_ring, mailbox, received):
    """The next block's message, in the order in which `_fetch_block` posts it."""
    rings.await_filled(q_ring, received)
    in_each_thread: gl.constexpr = gl.BlockedLayout([_MESSAGE_WORDS], [32], [4], [0])
    message = mailbox.index(rings.slot_of(mailbox, received)).load(in_each_thread)
    at = gl.arange(0, _MESSAGE_WORDS, in_each_thread)
    fields = ()
    for field in gl.static_range(_FIELDS):
        fields += (gl.sum(gl.where(at == field, message, 0), 0),)  # type: ignore[assignment]
    return fields


@gluon.jit
def _score(q_ring, received, k_ring, count, READER: gl.constexpr, scores: gl.constexpr):
    PIECES: gl.constexpr = k_ring[0].shape[0] // k_ring[1].shape[0]
    score = gl.full([WARPGROUP_ROWS, k_ring[0].shape[1]], 0, gl.float32, scores)
    for piece in gl.static_range(PIECES):
        q = rings.piece_of(q_ring, received, READER * PIECES + piece)
        k = rings.piece_of(k_ring, count, piece).permute((1, 0))
        score = hopper.warpgroup_mma(q, k, score, use_acc=piece > 0, is_async=True)
    return hopper.warpgroup_mma_wait(0, [score])


@gluon.jit
def _round(weight, dtype: gl.constexpr, layout: gl.constexpr):
    """In pairs, or ptxas may swap the halves of each register twice."""
    TYPE: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = "cvt.rn." + TYPE + ".f32 $0, $2, $1;"
    rounded = gl.inline_asm_elementwise(CODE, "=r,r,r", [weight], dtype.value, is_pure=True, pack=2)
    return gl.convert_layout(rounded, layout)


@gluon.jit
def _store_rows(rows, offs_dim, stride, values, mask_rows, SIZE: gl.constexpr):
    """Through shared memory, so that each thread stores 16 bytes at a time."""
    store_rows(
        gl.convert_layout(rows, gl.SliceLayout(1, BY_ROW)),
        gl.arange(0, offs_dim.shape[0], gl.SliceLayout(0, BY_ROW)),
        stride,
        gl.convert_layout(values.to(rows.dtype.element_ty), BY_ROW),
        gl.convert_layout(mask_rows, gl.SliceLayout(1, BY_ROW)),
        SIZE,
    )


@gluon.jit
def _sweep(shared, received, count, block, message, outputs, reach, scoring,
           READER: gl.constexpr, V_SIZE: gl.constexpr):  # fmt: skip
    q_ring, k_ring, v_ring, _ = shared
    first_tile, end_tile, end_key, first_inner, end_inner = message[:5]
    KEYS: gl.constexpr = v_ring[0].shape[1]
    V_WIDTH: gl.constexpr = v_ring[0].shape[2]
    scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    totals: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V_WIDTH, 16])
    by_score: gl.constexpr = gl.SliceLayout(1, scores)
    by_total: gl.constexpr = gl.SliceLayout(1, totals)
    offs_row = READER * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, by_score)
    offs_key = gl.arange(0, KEYS, gl.SliceLayout(0, scores))
    first_seen, last_seen = blocks.seen_by(block, offs_row, reach)
    last_seen = gl.minimum(last_seen, end_key - 1)
    maximum = gl.full([WARPGROUP_ROWS], float("-inf"), gl.float32, by_score)
    exp_sum = gl.full([WARPGROUP_ROWS], 0, gl.float32, by_score)
    total = gl.full([WARPGROUP_ROWS, V_WIDTH], 0, gl.float32, totals)
    for tile in range(first_tile, end_tile):
        rings.await_filled(k_ring, count)
        score = _score(q_ring, received, k_ring, count, READER, scores)
        rings.mark_freed(k_ring, count)
        weight, decay, maximum, exp_sum = weigh(
            score, maximum, exp_sum, scoring, tile * KEYS + offs_key,
            first_seen, last_seen, (tile >= first_inner) & (tile < end_inner),
        )  # fmt: skip
        total *= gl.convert_layout(decay, by_total)[:, None]
        rings.await_filled(v_ring, count)
        values = rings.piece_of(v_ring, count, 0)
        weight = _round(weight, values.dtype, gl.DotOperandLayout(0, totals, 2))
        total = hopper.warpgroup_mma(weight, values, total)
        rings.mark_freed(v_ring, count)
        count += 1
    rings.mark_freed(q_ring, received)
    store_results(
        outputs, block, (message[10] != 0, message[11], message[12]), total,
        gl.convert_layout(maximum, by_total), gl.convert_layout(exp_sum, by_total),
        READER * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, by_total),
        gl.arange(0, V_WIDTH, gl.SliceLayout(0, totals)), _store_rows, V_SIZE,
    )  # fmt: skip


@gluon.jit
def _read(shared, outputs, group, reach, scoring, READER: gl.constexpr, V_SIZE: gl.constexpr):
    q_ring, k_ring, v_ring, mailbox = shared
    received, count = gl.to_tensor(0), gl.to_tensor(0)
    message = _receive(q_ring, mailbox, received)
    # Addresses that were hoisted out of this loop would take the inner one's registers.
    while tl.condition(message[1] > 0, disable_licm=True):
        tiles = message[1] - message[0]
        block = message[5], message[6], message[7], message[8].to(gl.int64), group, message[9]
        if READER > 0 and blocks.rows_left(block) <= READER * WARPGROUP_ROWS:
            rings.mark_freed(q_ring, received)
            for skipped in range(tiles):
                rings.await_filled(k_ring, count + skipped)
                rings.mark_freed(k_ring, count + skipped)
                rings.await_filled(v_ring, count + skipped)
                rings.mark_freed(v_ring, count + skipped)
        else:
            _sweep(shared, received, count, block, message, outputs, reach, scoring, READER, V_SIZE)
        received, count = received + 1, count + tiles
        message = _receive(q_ring, mailbox, received)


@gluon.jit
def run(
    queries, k_cache, v_cache, outputs, lengths, tables, split, tickets, group, reach, scoring,
    PAGE: gl.constexpr, K_SIZE: gl.constexpr, V_SIZE: gl.constexpr,
    ROWS: gl.constexpr, KEYS: gl.constexpr, K_MAIN: gl.constexpr, K_TAIL: gl.constexpr,
    V_WIDTH: gl.constexpr, PAIRS: gl.constexpr, REQUESTS: gl.constexpr, BLOCKS: gl.constexpr,
    Q_SLOTS: gl.constexpr, SLOTS: gl.constexpr, HOPPER: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = outputs[0][0].dtype.element_ty
    SLABS: gl.constexpr = (K_SIZE + _SLAB - 1) // _SLAB
    PIECES: gl.constexpr = 3 if SLABS == 3 else 1  # a buffer's width is a power of two
    WIDTH: gl.constexpr = SLABS * _SLAB // PIECES
    READERS: gl.constexpr = ROWS // WARPGROUP_ROWS
    IS_FP8: gl.constexpr = k_cache[0].dtype.element_ty != dtype
    WRITERS: gl.constexpr = 1 if IS_FP8 else 128  # a copy arrives for the thread that began it
    shared = (
        rings.allocate(dtype, Q_SLOTS, READERS * PIECES, WARPGROUP_ROWS, WIDTH, 1, READERS),
        rings.allocate(dtype, SLOTS, PIECES, KEYS, WIDTH, WRITERS, READERS),
        rings.allocate(dtype, SLOTS, 1, KEYS, V_WIDTH, WRITERS, READERS),
        gl.allocate_shared_memory(
            gl.int32, [Q_SLOTS, _MESSAGE_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
    )
    # The rest of a compute unit's registers are for the warpgroup that fetches.
    REGISTERS: gl.constexpr = 216 if IS_FP8 else 224
    gl.warp_specialize(
        (
            (fetch, (shared, queries, k_cache, v_cache, lengths, tables, split, tickets, group,
                     reach, PAGE, K_SIZE, V_SIZE, ROWS, KEYS, REQUESTS, BLOCKS)),
            (_read, (shared, outputs, group, reach, scoring, 0, V_SIZE)),
            (_read, (shared, outputs, group, reach, scoring, 1, V_SIZE)),
        )[: 1 + READERS],
        (4, 4)[:READERS],
        (REGISTERS, REGISTERS)[:READERS],
    )  # fmt: skip
