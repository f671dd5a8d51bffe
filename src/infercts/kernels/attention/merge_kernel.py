# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Merges the parts of some rows of one KV head, for one slice of V's columns."""

import triton
import triton.language as tl

from infercts.kernels.attention import share_kernel as sharing
from infercts.kernels.attention.softmax_kernel import load_sink, normalise
from infercts.kernels.hopper import follow_previous_kernel


@triton.jit
def _cut_block(entry, lengths, shares, reach, blocking, KEYS: tl.constexpr, REQUESTS: tl.constexpr):
    """An entry's request and block, the block's first share, and how many it has a part in.

    Where requests are few and have one block each, an entry is a request. Otherwise it is the cut
    at the end of a share, and the entries of all cuts in a block take turns at its rows. The last
    two results are this entry's turn and the number of turns.
    """
    listed = tl.arange(0, REQUESTS)
    _, each, lined, _ = sharing.measure_all(listed, lengths, reach, blocking, KEYS)
    places = each * lined
    share = sharing.share_size(tl.sum(places), shares, blocking)
    cut, by_cut = (entry + 1) * share, (shares < lengths[4]) | (blocking is not None)
    passed = tl.where(by_cut, tl.cumsum(places, 0) <= cut, listed < entry)
    request, begin = sharing.first_after(passed, places)
    own = tl.sum(tl.where((listed == request) & (lined > 0), each, 0))
    block = 0
    if blocking is not None:
        block = (cut - begin) // tl.maximum(own, 1)
        begin += block * own
    first = begin // share
    parts = tl.cdiv(begin + own, share) - first
    is_cut = (parts > 1) & ((begin < cut) | ~by_cut)
    turn, turns = tl.where(by_cut, entry - first, 0), tl.where(by_cut, parts - 1, 1)
    return tl.where(is_cut, request, 0), block, first, tl.where(is_cut, parts, 0), turn, turns


@triton.jit(do_not_specialize=[
    "stride_out_token", "stride_out_head", "stride_part_token", "stride_part_head",
    "requests", "span", "is_chunked", "sinks", "stride_sinks", "has_sinks",
    "parts", "many_blocks", "group", "entry_programs",
])  # fmt: skip
def merge(
    out, stride_out_token, stride_out_head, stride_out_dim,
    partial, stride_partial_token, stride_partial_head, stride_partial_segment,
    part_max, part_sum, stride_part_token, stride_part_head,
    starts, stride_starts, seq_lens, stride_seq_lens, requests, span, is_chunked,
    sinks, stride_sinks, has_sinks, parts, many_blocks, group, entry_programs,
    V_SIZE: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, REQUESTS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With REQUESTS, `parts` counts the shares; else each token's segments.

    ROWS is the size of a block, where a request may have several in the line.
    """
    offs_dim = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    mask_dim = offs_dim < V_SIZE
    # The lengths were final before `attend` began, so they are read while it runs.
    if REQUESTS is None:
        first_token, skipped_tokens, first_row, row_step = 0, 0, tl.program_id(0), 1
        end_row = tl.minimum(first_row + 1, tl.load(starts + requests * stride_starts) * group)
    else:
        lengths = starts, stride_starts, seq_lens, stride_seq_lens, requests
        request, block, first_share, parts, turn, turns = _cut_block(
            tl.program_id(0) // entry_programs, lengths, parts, (span, is_chunked != 0),
            None if ROWS is None else (group, ROWS, many_blocks), KEYS, REQUESTS,
        )  # fmt: skip
        first_token = tl.load(starts + request * stride_starts)
        end_row = (tl.load(starts + (request + 1) * stride_starts) - first_token) * group
        first_row = turn * entry_programs + tl.program_id(0) % entry_programs
        row_step, skipped_tokens = turns * entry_programs, 0
        if ROWS is not None:
            first_row += block * ROWS
            end_row, skipped_tokens = tl.minimum(end_row, (block + 1) * ROWS), block * ROWS // group
    if (parts == 0) | (first_row >= end_row):
        if tl.program_id(0) + tl.program_id(1) == 0:  # or this kernel could end before `attend`
            follow_previous_kernel(HOPPER)
        return

    for row in tl.range(first_row, end_row, row_step, num_stages=1):
        head = tl.cast(tl.program_id(1) * group + row % group, tl.int64)
        token = tl.cast(row // group, tl.int64)
        part_row = token - skipped_tokens
        offs_part = part_row * stride_part_token + head * stride_part_head
        partial_row = partial + part_row * stride_partial_token + head * stride_partial_head
        maximum = tl.full([], float("-inf"), tl.float32)
        exp_sum = tl.full([], 0, tl.float32)
        total = tl.full([COLUMNS], 0, tl.float32)
        for first_part in tl.range(0, parts, PARTS, num_stages=1):
            part = first_part + tl.arange(0, PARTS).to(tl.int64)
            mask_part = part < parts
            segment = (
                part if REQUESTS is None else sharing.segment_of(first_share + part, part == 0)
            )
            places = partial_row + segment[:, None] * stride_partial_segment + offs_dim[None, :]
            follow_previous_kernel(HOPPER)  # as late as can be
            totals = tl.load(places, mask=mask_part[:, None] & mask_dim[None, :], other=0.0)
            maxima = tl.load(part_max + offs_part + segment, mask=mask_part, other=float("-inf"))
            exp_sums = tl.load(part_sum + offs_part + segment, mask=mask_part, other=0.0)
            raised = tl.maximum(maximum, tl.max(maxima, 0))
            shift = tl.where(raised > float("-inf"), raised, 0.0)
            weight, decay = tl.exp2(maxima - shift), tl.exp2(maximum - shift)
            total = total * decay + tl.sum(totals * weight[:, None], 0)
            exp_sum = exp_sum * decay + tl.sum(exp_sums * weight, 0)
            maximum = raised

        sink = load_sink(sinks, stride_sinks, has_sinks, head)
        result = normalise(total, maximum, exp_sum, sink).to(out.dtype.element_ty)
        out_row = out + (first_token + token) * stride_out_token + head * stride_out_head
        tl.store(out_row + offs_dim * stride_out_dim, result, mask=mask_dim)
