# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Dense latent attention: one share of a step's work, for one block of heads.

A task is one block of a request's tokens against all its key tiles. The tasks lie in one line,
which is cut into equal shares. Every program works this out from the lengths on the device, so a
graph can replay with any. A share may cut two tasks, its first and its last.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.latent.keys_kernel import divide, place_keys
from infercts.kernels.latent.softmax_kernel import LOG2_E, finish
from infercts.kernels.latent.tiles import SET_UP_TILES

SET_UP = tl.constexpr(SET_UP_TILES)
_REQUESTS = tl.constexpr(128)  # whose lengths are read at a time
UNSPECIALISED = [
    "lse", "stride_lse_token", "stride_lse_head", "has_lse", "sinks", "stride_sinks", "has_sinks",
    "starts", "stride_starts", "seq_lens", "stride_seq_lens", "requests", "table",
    "stride_table_request", "stride_table_page", "page_size", "reciprocal", "shift", "window",
    "heads", "block_heads", "cuts", "statistics", "may_cut", "descale",
]  # fmt: skip


@triton.jit
def _tasks(new_tokens, length, window, block_tokens, KEYS: tl.constexpr):
    """How many tasks a request has, and the length of each in the line."""
    keys = length if window is None else tl.minimum(length, window + block_tokens + KEYS)
    return tl.cdiv(new_tokens, block_tokens), tl.cdiv(keys, KEYS) + SET_UP


@triton.jit
def _lengths(batch, request):
    starts, stride_starts, seq_lens, stride_seq_lens, requests = batch
    exists = request < requests
    first_token = tl.load(starts + request * stride_starts, mask=exists, other=0)
    end_token = tl.load(starts + (request + 1) * stride_starts, mask=exists, other=0)
    length = tl.load(seq_lens + request * stride_seq_lens, mask=exists, other=0)
    return first_token, end_token - first_token, length


@triton.jit
def _line_up(batch, window, block_tokens, offs, begin, end, KEYS: tl.constexpr):
    """The line's length; the first and last requests in [begin, end); and the first's place."""
    total, place, first, last = 0, 0, 0, 0
    for request in tl.range(0, batch[4], _REQUESTS, num_stages=1):
        _, new_tokens, length = _lengths(batch, request + offs)
        tasks, each = _tasks(new_tokens, length, window, block_tokens, KEYS)
        work = tasks * each
        if begin is not None:
            ends = total + tl.cumsum(work, 0)
            first += tl.sum((ends <= begin).to(tl.int32))
            last += tl.sum((ends < end).to(tl.int32))
            place += tl.sum(tl.where(ends <= begin, work, 0))
        total += tl.sum(work)
    return total, first, last, place


@triton.jit
def _part(count, size, parts):
    """So many of the equal parts of a size, rounded down. The product may need 64 bits."""
    return (tl.cast(count, tl.int64) * size // parts).to(tl.int32)


@triton.jit
def _capped(score, softcap):
    growth = tl.exp2(tl.minimum(score * (2 / softcap), 64.0))  # tanh is 1 long before it overflows
    return (growth - 1) / (growth + 1) * (softcap * LOG2_E)


@triton.jit
def _locate(source, tile, offs_key, FORMAT: tl.constexpr):
    cache, strides, pages, stride_page, page_size, reciprocal, shift = source[0]
    first_key, end_key = source[1]
    key = tile * offs_key.shape[0] + offs_key
    exists = (key >= first_key) & (key < end_key)
    column = divide(key, reciprocal, shift)
    page = tl.load(pages + column * stride_page, mask=exists, other=0)
    start, entry = cache + page.to(tl.int64) * strides[0], key - column * page_size
    return place_keys(start, entry, page_size, strides[1], strides[2], FORMAT), exists


@triton.jit
def _hide(score, source, tile, offs_row, offs_key, exists):
    first_position, block_heads, window, softcap = source[2]
    key = tile * offs_key.shape[0] + offs_key
    position = first_position + offs_row // block_heads
    if window is not None:
        if softcap > 0:
            score = _capped(score, softcap)
        score = tl.where(key[None, :] > position[:, None] - window, score, float("-inf"))
    if (tile + 1) * offs_key.shape[0] > first_position:
        score = tl.where(key[None, :] <= position[:, None], score, float("-inf"))
    return score


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend_dense(
    q, q_strides, cache, cache_strides, out, out_strides,
    lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks,
    partial, statistics, cuts, may_cut,
    starts, stride_starts, seq_lens, stride_seq_lens, requests,
    table, stride_table_request, stride_table_page, page_size, reciprocal, shift,
    scale, descale, window, softcap, heads, block_heads,
    ROWS: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr,
    INDICES: tl.constexpr, SWEEP: tl.constexpr, STORE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """For each token, `cuts` gets its first part's row in the scratch, and its count of parts.

    Few models have a window or a softcap, so they share one build: a softcap comes with a window.
    """
    follow_previous_kernel(HOPPER)
    batch = starts, stride_starts, seq_lens, stride_seq_lens, requests
    extras = lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks
    block_tokens = ROWS // block_heads
    descale = 1.0 if descale is None else tl.load(descale)
    scale *= descale * LOG2_E

    offs = INDICES(_REQUESTS)
    total = _line_up(batch, window, block_tokens, offs, None, None, KEYS)[0]
    shares = tl.minimum(tl.num_programs(1), total)
    if tl.program_id(1) >= shares:
        return
    begin, end = _part(tl.program_id(1), total, shares), _part(tl.program_id(1) + 1, total, shares)
    _, first_request, last_request, place = _line_up(
        batch, window, block_tokens, offs, begin, end, KEYS
    )

    # Addresses that were hoisted out of these loops would take the sums' registers.
    for request in tl.range(first_request, last_request + 1, disable_licm=True):
        first_token, new_tokens, length = _lengths(batch, request)
        tasks, each = _tasks(new_tokens, length, window, block_tokens, KEYS)
        # Without scratch, a task belongs to the share in which it begins.
        first_block = (tl.maximum(begin - place, 0) + (each - 1) * (1 - may_cut)) // each
        end_block = tl.minimum(tl.cdiv(end - place, each), tasks)
        for block in tl.range(first_block, end_block, disable_licm=True):
            task_begin = place + block * each
            skipped = tl.maximum(begin - task_begin, 0)
            reached = tl.where(may_cut != 0, tl.minimum(end - task_begin, each), each)
            offs_row = INDICES(ROWS)
            in_block, head = offs_row // block_heads, offs_row % block_heads
            head = (head + tl.program_id(0) * block_heads).to(tl.int64)
            in_request = block * block_tokens + in_block
            mask_row = (in_block < block_tokens) & (in_request < new_tokens) & (head < heads)
            token = (first_token + in_request).to(tl.int64)
            q_rows = q + token * q_strides[0] + head * q_strides[1]

            # Only keys that some row sees are loaded: others may hold NaN, which no weight cancels.
            first_position = length - new_tokens + block * block_tokens
            end_key = tl.minimum(first_position + block_tokens, length)
            first_key = 0 if window is None else tl.maximum(first_position - window + 1, 0)
            first_tile = first_key // KEYS + tl.maximum(skipped - SET_UP, 0)
            end_tile = tl.minimum(first_key // KEYS + reached - SET_UP, tl.cdiv(end_key, KEYS))
            pages = table + tl.cast(request, tl.int64) * stride_table_request
            paging = cache, cache_strides, pages, stride_table_page, page_size, reciprocal, shift
            source = paging, (first_key, end_key), (first_position, block_heads, window, softcap)
            sums = SWEEP(
                q_rows, q_strides[2], mask_row, source, first_tile, end_tile, scale,
                _locate, _hide, "plain", KEYS, EDGES,
            )  # fmt: skip

            # A share has two slots of scratch: for the task that it continues, and one it begins.
            slot = 2 * tl.program_id(1) + (skipped == 0)
            part_row = (slot * block_tokens + in_block).to(tl.int64) * heads + head
            is_whole = (skipped == 0) & (reached == each)
            if (skipped == 0) & (may_cut != 0):
                parts = shares - _part(total - task_begin - each, shares, total) - tl.program_id(1)
                tl.store(cuts + 2 * token, slot * block_tokens + in_block, mask_row & (head == 0))
                tl.store(cuts + 2 * token + 1, parts, mask_row & (head == 0))
            finish(
                sums, descale, token, head, mask_row, is_whole, part_row,
                out, out_strides, extras, partial, statistics, STORE, EDGES,
            )  # fmt: skip
        place += tasks * each
