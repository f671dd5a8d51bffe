# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The portable loop over the key tiles of one block."""

import triton
import triton.language as tl

from infercts.kernels import hopper
from infercts.kernels.attention import block_kernel as blocks
from infercts.kernels.attention.attend_kernel import store_results, store_rows, walk
from infercts.kernels.attention.softmax_kernel import weigh


@triton.jit
def _indices(COUNT: tl.constexpr):
    return tl.arange(0, COUNT)


@triton.jit
def widen(tile, dtype: tl.constexpr, HOPPER: tl.constexpr):
    if HOPPER and tile.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        tile = hopper.widen_fp8(tile.to(tl.int8, bitcast=True))
    return tile.to(dtype)


@triton.jit
def _load_tile(cache, part, page, offs_key, offs_dim, dtype: tl.constexpr,
               PAGE: tl.constexpr, SIZE: tl.constexpr, HOPPER: tl.constexpr):  # fmt: skip
    places, mask = blocks.locate_keys(cache, part, page, offs_key, offs_dim, PAGE, SIZE)
    return widen(tl.load(places, mask, other=0.0), dtype, HOPPER)


@triton.jit
def _load_pairs(cache, part, page, offs_key, offs_pair, dtype: tl.constexpr,
                PAGE: tl.constexpr, SIZE: tl.constexpr, HOPPER: tl.constexpr):  # fmt: skip
    """The even and the odd columns of fp8 values, which are read two at a time.

    Before Blackwell, a tile can be transposed on its way to the matrix unit only in 16-bit words.
    """
    base, stride_page, stride_slot, _ = cache
    words = base.to(tl.pointer_type(tl.int16)), stride_page // 2, stride_slot // 2, 1
    places, mask = blocks.locate_keys(words, part, page, offs_key, offs_pair, PAGE, SIZE // 2)
    pairs = tl.load(places, mask, other=0)
    if HOPPER and dtype == tl.bfloat16:
        even, odd = hopper.widen_fp8_pairs(pairs)
    else:
        even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True)
        odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return even.to(dtype), odd.to(dtype)


@triton.jit
def _load_queries(queries, block, offs_row, offs_dim, SIZE: tl.constexpr):
    places, mask = blocks.locate_queries(queries, block, offs_row, offs_dim, SIZE)
    return tl.load(places, mask, other=0.0)


@triton.jit
def _sweep(
    state, block, part, inner, destination, queries, k_cache, v_cache, outputs, reach, scoring,
    PAGE: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, K_MAIN: tl.constexpr, K_TAIL: tl.constexpr,
    V_WIDTH: tl.constexpr, PAIRS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = outputs[0][0].dtype.element_ty
    k_cache, v_cache = blocks.head_of(k_cache, block), blocks.head_of(v_cache, block)
    offs_row, offs_main = tl.arange(0, ROWS), tl.arange(0, K_MAIN)
    q_main = _load_queries(queries, block, offs_row, offs_main, K_SIZE).to(dtype)
    if K_TAIL > 0:
        offs_tail = K_MAIN + tl.arange(0, K_TAIL)
        q_tail = _load_queries(queries, block, offs_row, offs_tail, K_SIZE).to(dtype)
    first_seen, last_seen = blocks.seen_by(block, offs_row, reach)

    offs_v = tl.arange(0, V_WIDTH // 2 if PAIRS else V_WIDTH)
    maximum = tl.full([ROWS], float("-inf"), tl.float32)
    exp_sum = tl.full([ROWS], 0, tl.float32)
    total = tl.full([ROWS, offs_v.shape[0]], 0, tl.float32)
    odd_total = total
    for tile in range(part[2] // KEYS, tl.cdiv(part[3], KEYS)):
        offs_key = tile * KEYS + tl.arange(0, KEYS)
        page = blocks.load_pages(part, offs_key, PAGE)
        k = _load_tile(k_cache, part, page, offs_key, offs_main, dtype, PAGE, K_SIZE, HOPPER)
        score = tl.dot(q_main, tl.trans(k))
        if K_TAIL > 0:
            k = _load_tile(k_cache, part, page, offs_key, offs_tail, dtype, PAGE, K_SIZE, HOPPER)
            score = tl.dot(q_tail, tl.trans(k), score)
        # With few rows, a branch would cost more than the mask.
        weight, decay, maximum, exp_sum = weigh(
            score, maximum, exp_sum, scoring, offs_key, first_seen, last_seen,
            ROWS >= 64 and (tile >= inner[0]) & (tile < inner[1]),
        )  # fmt: skip
        if PAIRS:
            v, odd = _load_pairs(v_cache, part, page, offs_key, offs_v, dtype, PAGE, V_SIZE, HOPPER)
            odd_total = tl.dot(weight.to(dtype), odd, odd_total * decay[:, None])
        else:
            v = _load_tile(v_cache, part, page, offs_key, offs_v, dtype, PAGE, V_SIZE, HOPPER)
        total = tl.dot(weight.to(dtype), v, total * decay[:, None])
    if PAIRS:
        total = tl.join(total, odd_total).reshape(ROWS, V_WIDTH)
    store_results(
        outputs, block, destination, total, maximum, exp_sum, offs_row, tl.arange(0, V_WIDTH),
        store_rows, V_SIZE,
    )  # fmt: skip
    return state


@triton.jit
def run(
    queries, k_cache, v_cache, outputs, lengths, tables, split, tickets, group, reach, scoring,
    PAGE: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, K_MAIN: tl.constexpr, K_TAIL: tl.constexpr,
    V_WIDTH: tl.constexpr, PAIRS: tl.constexpr, REQUESTS: tl.constexpr, BLOCKS: tl.constexpr,
    Q_SLOTS: tl.constexpr, SLOTS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program does one job."""
    walk(
        tl.program_id(0), tl.program_id(0), _sweep,
        (queries, k_cache, v_cache, outputs, reach, scoring,
         PAGE, K_SIZE, V_SIZE, ROWS, KEYS, K_MAIN, K_TAIL, V_WIDTH, PAIRS, HOPPER),
        _indices, lengths, tables, split, group, reach, ROWS, KEYS, REQUESTS, BLOCKS,
    )  # fmt: skip
