# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Finds a job's blocks of query rows and its part of their keys, and stores the results."""

import triton
import triton.language as tl

from infercts.kernels.attention import block_kernel as blocks
from infercts.kernels.attention import share_kernel as sharing
from infercts.kernels.attention.softmax_kernel import load_sink, normalise
from infercts.kernels.hopper import follow_previous_kernel

UNSPECIALISED = [
    "requests", "span", "is_chunked", "group", "sinks", "stride_sinks", "has_sinks", "tickets",
    "jobs", "kv_heads", "shares", "many_blocks", "one_block_each", "is_split",
    "stride_table_request", "stride_part_token", "stride_part_head", "part_max", "part_sum",
]  # fmt: skip


@triton.jit
def _find_block(program, lengths, one_block_each, group, ROWS: tl.constexpr):
    """A program's request, and its block of rows there.

    Request r owns the programs from starts[r] * group // ROWS + r on. That leaves room for each
    one's last, partial block without a prefix sum.
    """
    starts, stride_starts, _, _, requests = lengths
    low = tl.where(one_block_each != 0, program, 0)
    high = tl.where(one_block_each != 0, program, requests - 1)
    first_program = low
    while low < high:
        middle = (low + high + 1) // 2
        owned_from = tl.load(starts + middle * stride_starts) * group // ROWS + middle
        reached = owned_from <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)
        first_program = tl.where(reached, owned_from, first_program)
    return low, program - first_program


@triton.jit
def _find_share(program, listed, lengths, shares, reach, blocking, KEYS: tl.constexpr):
    """A program's first and last request, its size, and how much of the first request it skips.

    The programs after the shares take one block each of those that are off the line, last first.
    """
    _, places, lined, unlined = sharing.measure_all(listed, lengths, reach, blocking, KEYS)
    places *= lined
    if blocking is not None:
        places = tl.where(program < shares, places, unlined)
    ends, all_places = tl.cumsum(places, 0), tl.sum(places)
    share = sharing.share_size(all_places, shares, blocking)
    begin = program * share
    if blocking is not None:
        share = tl.where(program < shares, share, 1)
        begin = tl.where(program < shares, begin, all_places - 1 - (program - shares))
    first_request, request_begin = sharing.first_after(ends <= begin, places)
    last_request = tl.sum((ends < tl.minimum(begin + share, all_places)).to(tl.int32))
    return first_request, tl.where(begin < 0, -1, last_request), share, begin - request_begin


@triton.jit
def walk(
    job, state, VISIT: tl.constexpr, context, INDICES: tl.constexpr,
    lengths, tables, split, group, reach,
    ROWS: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Calls VISIT for each block of a job, and hands each call's result to the next as `state`.

    A job is a share or a block, for one KV head. VISIT gets the block, its part of the keys, the
    range of tiles that need no mask, and where its results go.
    """
    starts, stride_starts, seq_lens, stride_seq_lens, _ = lengths
    table, stride_table_request, stride_table_page = tables
    jobs, kv_heads, shares, many_blocks, one_block_each, is_split = split
    program, kv_head = job // kv_heads, (job % kv_heads).to(tl.int64)
    blocking = (group, ROWS, many_blocks) if BLOCKS else None
    if REQUESTS is None:
        # Last first, because a prefill's last blocks take longest.
        program = jobs // kv_heads - 1 - program
        first_request, first_block = _find_block(program, lengths, one_block_each, group, ROWS)
        last_request = first_request
    else:
        first_request, last_request, share, skipped = _find_share(
            program, INDICES(REQUESTS), lengths, shares, reach, blocking, KEYS
        )

    # Addresses that were hoisted out of these loops would take the innermost one's registers.
    for request in tl.range(first_request, last_request + 1, disable_licm=True):
        first_token = tl.load(starts + request * stride_starts)
        new_tokens = tl.load(starts + (request + 1) * stride_starts) - first_token
        cached = tl.load(seq_lens + request * stride_seq_lens) - new_tokens
        pages = table + tl.cast(request, tl.int64) * stride_table_request
        if REQUESTS is None:
            end_block = tl.minimum(first_block + 1, tl.cdiv(new_tokens * group, ROWS))
        else:
            own_first, places, lined, _unlined = sharing.measure(
                new_tokens, cached + new_tokens, reach, blocking, KEYS
            )
            first_block, end_block = 0, lined
            if BLOCKS:
                first_block = tl.maximum(skipped, 0) // places
                end_block = tl.minimum(tl.cdiv(skipped + share, places), lined)
                if program >= shares:
                    first_block, end_block = skipped, skipped + 1

        for index in tl.range(first_block, end_block, disable_licm=True):
            block = first_token, new_tokens, cached, kv_head, group, index * ROWS
            first_key, first_position = blocks.seen_by(block, 0, reach)
            common_key, last_position = blocks.seen_by(block, ROWS - 1, reach)
            inner = tl.cdiv(common_key, KEYS), (first_position + 1) // KEYS
            end_key = last_position + 1
            if REQUESTS is None:
                segment = tl.program_id(1)
                tiles = tl.cdiv(tl.cdiv(end_key, KEYS) - first_key // KEYS, tl.num_programs(1))
                first_tile = first_key // KEYS + segment * tiles
                is_whole, part_token = is_split == 0, 0
            else:
                before, tiles = skipped - index * places, share
                if BLOCKS and program >= shares:
                    before, tiles = 0, places
                first_tile = own_first + before
                is_whole = (before <= 0) & (places <= before + tiles)
                part_token = first_token + index * ROWS // group
                segment = sharing.segment_of(program, before <= 0)
            first_key = tl.maximum(first_key, first_tile * KEYS)
            end_key = tl.minimum(end_key, (first_tile + tiles) * KEYS)
            has_keys = first_key < end_key
            first_key, end_key = tl.where(has_keys, first_key, 0), tl.where(has_keys, end_key, 0)
            part = pages, stride_table_page, first_key, end_key
            state = VISIT(state, block, part, inner, (is_whole, part_token, segment), *context)
        if REQUESTS is not None:
            skipped -= lined * places
    return state


@triton.jit
def store_rows(rows, offs_dim, stride, values, mask_rows, SIZE: tl.constexpr):
    tl.store(
        rows[:, None] + offs_dim[None, :].to(tl.int64) * stride,
        values.to(rows.dtype.element_ty),
        mask=mask_rows[:, None] & (offs_dim < SIZE)[None, :],
    )


@triton.jit
def store_results(outputs, block, destination, total, maximum, exp_sum, offs_row, offs_dim,
                  STORE: tl.constexpr, V_SIZE: tl.constexpr):  # fmt: skip
    """A whole block's rows go to `out`, and a part's to the scratch."""
    out, stride_out_token, stride_out_head, stride_out_dim = outputs[0]
    partial, stride_partial_token, stride_partial_head, stride_partial_segment = outputs[1]
    part_max, part_sum, stride_part_token, stride_part_head = outputs[2]
    sinks, stride_sinks, has_sinks, v_descale = outputs[3]
    is_whole, part_token, segment = destination
    token, head, mask_row = blocks.locate_rows(block, offs_row)
    if v_descale is not None:
        total *= tl.load(v_descale)
    if is_whole:
        sink = load_sink(sinks, stride_sinks, has_sinks, head)[:, None]
        result = normalise(total, maximum[:, None], exp_sum[:, None], sink)
        out_rows = out + token * stride_out_token + head * stride_out_head
        STORE(out_rows, offs_dim, stride_out_dim, result, mask_row, V_SIZE)
    else:
        part_row = token - part_token
        offs_part = part_row * stride_part_token + head * stride_part_head + segment
        tl.store(part_max + offs_part, maximum, mask=mask_row)
        tl.store(part_sum + offs_part, exp_sum, mask=mask_row)
        part_rows = partial + part_row * stride_partial_token + head * stride_partial_head
        part_rows += segment.to(tl.int64) * stride_partial_segment
        store_rows(part_rows, offs_dim, 1, total, mask_row, V_SIZE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend(
    q, stride_q_token, stride_q_head, stride_q_dim,
    k_cache, stride_k_page, stride_k_slot, stride_k_head, stride_k_dim,
    v_cache, stride_v_page, stride_v_slot, stride_v_head, stride_v_dim,
    out, stride_out_token, stride_out_head, stride_out_dim,
    partial, stride_partial_token, stride_partial_head, stride_partial_segment,
    part_max, part_sum, stride_part_token, stride_part_head,
    starts, stride_starts, seq_lens, stride_seq_lens, requests,
    sinks, span, is_chunked, group, stride_sinks, has_sinks,
    table, stride_table_request, stride_table_page,
    tickets, jobs, kv_heads, shares, many_blocks, one_block_each, is_split,
    scale, softcap, q_descale, k_descale, v_descale,
    PAGE: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, K_MAIN: tl.constexpr, K_TAIL: tl.constexpr,
    V_WIDTH: tl.constexpr, PAIRS: tl.constexpr,
    REQUESTS: tl.constexpr, BLOCKS: tl.constexpr,
    Q_SLOTS: tl.constexpr, SLOTS: tl.constexpr, RUN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With REQUESTS the parts are shares, and otherwise segments.

    BLOCKS says that a request may have several blocks in the line. RUN comes from sweep_kernel.py
    or from its twin.
    """
    follow_previous_kernel(HOPPER)
    if q_descale is not None:
        scale *= tl.load(q_descale)
    if k_descale is not None:
        scale *= tl.load(k_descale)
    RUN(
        (q, stride_q_token, stride_q_head, stride_q_dim),
        (k_cache, stride_k_page, stride_k_slot, stride_k_head, stride_k_dim),
        (v_cache, stride_v_page, stride_v_slot, stride_v_head, stride_v_dim),
        (
            (out, stride_out_token, stride_out_head, stride_out_dim),
            (partial, stride_partial_token, stride_partial_head, stride_partial_segment),
            (part_max, part_sum, stride_part_token, stride_part_head),
            (sinks, stride_sinks, has_sinks, v_descale),
        ),
        (starts, stride_starts, seq_lens, stride_seq_lens, requests),
        (table, stride_table_request, stride_table_page),
        (jobs, kv_heads, shares, many_blocks, one_block_each, is_split),
        tickets, group, (span, is_chunked != 0), (scale, softcap),
        PAGE, K_SIZE, V_SIZE, ROWS, KEYS, K_MAIN, K_TAIL, V_WIDTH, PAIRS, REQUESTS, BLOCKS,
        Q_SLOTS, SLOTS, HOPPER,
    )  # fmt: skip
