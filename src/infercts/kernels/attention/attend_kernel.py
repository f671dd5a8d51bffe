# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""One block of query rows against one part of the keys: a request's segment, or a share of all.

A row is a (token, head) pair of one KV head, so any GQA ratio fills the tile. Scores are kept in
units of log2. Page numbers and token rows are widened to 64 bits before they meet a stride.
"""

import triton
import triton.language as tl

from infercts.kernels.attention import share_kernel as sharing
from infercts.kernels.hopper import follow_previous_kernel

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def normalise(total, maximum, exp_sum, sink):
    """total / (exp_sum + the sink's weight), and 0 for a row that saw no key."""
    if sink is not None:
        # The weight overflows only where the sink takes everything, and 0 is then right.
        exp_sum += tl.exp2(sink * LOG2_E - maximum)
    return tl.where(exp_sum > 0, total / exp_sum, 0.0)


@triton.jit
def _tanh(x):
    growth = tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0))  # it is 1 long before that overflows
    return (growth - 1) / (growth + 1)


@triton.jit
def _find_block(
    starts, stride_starts, requests, one_block_each, GROUP: tl.constexpr, ROWS: tl.constexpr
):
    """This program's request, and its block of rows there.

    Request r owns the programs from starts[r] * GROUP // ROWS + r on. That leaves room for each
    one's last, partial block without a prefix sum.
    """
    program = tl.program_id(0)
    low = tl.where(one_block_each != 0, program, 0)
    high = tl.where(one_block_each != 0, program, requests - 1)
    first_program = low
    while low < high:
        middle = (low + high + 1) // 2
        owned_from = tl.load(starts + middle * stride_starts) * GROUP // ROWS + middle
        reached = owned_from <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)
        first_program = tl.where(reached, owned_from, first_program)
    return low, program - first_program


@triton.jit
def _load_columns(rows, mask_rows, stride, FIRST: tl.constexpr, WIDTH: tl.constexpr,
                  SIZE: tl.constexpr):  # fmt: skip
    """Columns [FIRST, FIRST + WIDTH) behind each row pointer. Masked elements are 0, never NaN."""
    offs = FIRST + tl.arange(0, WIDTH)
    mask = mask_rows[:, None]
    if FIRST + WIDTH > SIZE:
        mask = mask & (offs < SIZE)[None, :]
    return tl.load(rows[:, None] + offs[None, :].to(tl.int64) * stride, mask=mask, other=0.0)


@triton.jit
def _store_rows(rows, stride, values, mask_rows, SIZE: tl.constexpr):
    offs_dim = tl.arange(0, values.shape[1])
    tl.store(
        rows[:, None] + offs_dim[None, :].to(tl.int64) * stride,
        values.to(rows.dtype.element_ty),
        mask=mask_rows[:, None] & (offs_dim < SIZE)[None, :],
    )


@triton.jit(do_not_specialize=["requests", "one_block_each", "window", "stride_table_request",
                               "stride_part_token", "stride_part_head"])  # fmt: skip
def attend(
    q, stride_q_token, stride_q_head, stride_q_dim,
    k_cache, stride_k_page, stride_k_slot, stride_k_head, stride_k_dim,
    v_cache, stride_v_page, stride_v_slot, stride_v_head, stride_v_dim,
    out, stride_out_token, stride_out_head, stride_out_dim,
    partial, stride_partial_token, stride_partial_head, stride_partial_segment,
    part_max, part_sum, stride_part_token, stride_part_head,
    starts, stride_starts, seq_lens, stride_seq_lens,
    table, stride_table_request, stride_table_page, requests, one_block_each,
    scale, window, softcap, sinks, stride_sinks, k_descale, v_descale,
    GROUP: tl.constexpr, PAGE: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    K_MAIN: tl.constexpr, K_TAIL: tl.constexpr, V_WIDTH: tl.constexpr,
    REQUESTS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With REQUESTS the parts are shares, and with `partial` alone, segments."""
    follow_previous_kernel(HOPPER)
    kv_head = tl.program_id(1).to(tl.int64)
    part, parts = tl.program_id(2), tl.num_programs(2)
    if k_descale is not None:
        scale *= tl.load(k_descale)
    k_cache += kv_head * stride_k_head
    v_cache += kv_head * stride_v_head
    if REQUESTS is None:
        first_request, block = _find_block(
            starts, stride_starts, requests, one_block_each, GROUP, ROWS
        )
        last_request = first_request
    else:
        tiles, ends = sharing.line_up(
            starts, stride_starts, seq_lens, stride_seq_lens, requests, window, KEYS, REQUESTS
        )
        all_tiles = tl.sum(tiles)
        share = tl.cdiv(all_tiles, parts)
        first_request, begin = sharing.first_after(ends <= part * share, tiles)
        last_request = tl.sum((ends < tl.minimum((part + 1) * share, all_tiles)).to(tl.int32))
        block, skipped = tl.program_id(0), part * share - begin
    first_row = block * ROWS
    offs_row = first_row + tl.arange(0, ROWS)
    head = kv_head * GROUP + offs_row % GROUP

    # Addresses that were hoisted out of this loop would take the inner one's registers.
    for request in tl.range(first_request, last_request + 1, disable_licm=True):
        first_token = tl.load(starts + request * stride_starts)
        new_tokens = tl.load(starts + (request + 1) * stride_starts) - first_token
        cached = tl.load(seq_lens + request * stride_seq_lens) - new_tokens
        token = (first_token + offs_row // GROUP).to(tl.int64)

        # Only keys that some row sees are loaded: others may hold NaN, which no weight cancels.
        end_key = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, new_tokens)
        first_key, first_tile, end_tile = sharing.tile_range(
            cached + first_row // GROUP, end_key, window, KEYS
        )
        if REQUESTS is not None:
            own_first, own = sharing.request_tiles(new_tokens, cached + new_tokens, window, KEYS)
            first_tile = tl.maximum(first_tile, own_first + skipped)
            end_tile = tl.minimum(end_tile, own_first + skipped + share)
            is_whole = (skipped <= 0) & (own <= skipped + share)
            part_row = (offs_row // GROUP).to(tl.int64)
            segment = sharing.segment_of(part, skipped <= 0)
            skipped -= own
        else:
            tiles_each = tl.cdiv(end_tile - first_tile, parts)
            first_tile += part * tiles_each
            end_tile = tl.minimum(end_tile, first_tile + tiles_each)
            is_whole, part_row, segment = partial is None, token, part

        if first_row < new_tokens * GROUP:
            mask_row = offs_row < new_tokens * GROUP
            position = cached + offs_row // GROUP
            q_rows = q + token * stride_q_token + head * stride_q_head
            q_main = _load_columns(q_rows, mask_row, stride_q_dim, 0, K_MAIN, K_SIZE)
            if K_TAIL > 0:
                q_tail = _load_columns(q_rows, mask_row, stride_q_dim, K_MAIN, K_TAIL, K_SIZE)
            pages = table + tl.cast(request, tl.int64) * stride_table_request

            maximum = tl.full([ROWS], float("-inf"), tl.float32)
            exp_sum = tl.full([ROWS], 0, tl.float32)
            total = tl.full([ROWS, V_WIDTH], 0, tl.float32)
            for tile in range(first_tile, end_tile):
                offs_key = tile * KEYS + tl.arange(0, KEYS)
                mask_key = offs_key < end_key
                visible = offs_key[None, :] <= position[:, None]
                if window is not None:
                    mask_key &= offs_key >= first_key
                    visible &= offs_key[None, :] > position[:, None] - window
                page = tl.load(pages + offs_key // PAGE * stride_table_page, mask=mask_key, other=0)
                page = page.to(tl.int64)
                slot = (offs_key % PAGE).to(tl.int64)

                k_rows = k_cache + page * stride_k_page + slot * stride_k_slot
                k = _load_columns(k_rows, mask_key, stride_k_dim, 0, K_MAIN, K_SIZE)
                score = tl.dot(q_main, tl.trans(k.to(q_main.dtype)))
                if K_TAIL > 0:
                    k = _load_columns(k_rows, mask_key, stride_k_dim, K_MAIN, K_TAIL, K_SIZE)
                    score = tl.dot(q_tail, tl.trans(k.to(q_main.dtype)), score)
                if softcap is not None:
                    score = _tanh(score * (scale / softcap)) * (softcap * LOG2_E)
                else:
                    score *= scale * LOG2_E
                score = tl.where(visible, score, float("-inf"))

                raised = tl.maximum(maximum, tl.max(score, 1))
                shift = tl.where(raised > float("-inf"), raised, 0.0)  # -inf - -inf would be NaN
                weight = tl.exp2(score - shift[:, None])
                decay = tl.exp2(maximum - shift)
                v_rows = v_cache + page * stride_v_page + slot * stride_v_slot
                v = _load_columns(v_rows, mask_key, stride_v_dim, 0, V_WIDTH, V_SIZE)
                total = tl.dot(weight.to(q_main.dtype), v.to(q_main.dtype), total * decay[:, None])
                exp_sum = exp_sum * decay + tl.sum(weight, 1)
                maximum = raised

            if v_descale is not None:
                total *= tl.load(v_descale)
            if is_whole:
                sink = None if sinks is None else tl.load(sinks + head * stride_sinks)[:, None]
                result = normalise(total, maximum[:, None], exp_sum[:, None], sink)
                out_rows = out + token * stride_out_token + head * stride_out_head
                _store_rows(out_rows, stride_out_dim, result, mask_row, V_SIZE)
            elif partial is not None:
                offs_part = part_row * stride_part_token + head * stride_part_head + segment
                tl.store(part_max + offs_part, maximum, mask=mask_row)
                tl.store(part_sum + offs_part, exp_sum, mask=mask_row)
                part_rows = partial + part_row * stride_partial_token + head * stride_partial_head
                part_rows += segment.to(tl.int64) * stride_partial_segment
                _store_rows(part_rows, 1, total, mask_row, V_SIZE)
