# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Merges the parts of one (token, head), for one slice of V's columns."""

import triton
import triton.language as tl

from infercts.kernels.attention import share_kernel as sharing
from infercts.kernels.attention.attend_kernel import normalise
from infercts.kernels.hopper import follow_previous_kernel


@triton.jit
def _cut_request(entry, requests, shares, tiles, ends):
    """A request, its first share, and how many it has a part in; or 0, if there is none to merge.

    An entry is a request. Where shares are fewer it is a share, and means the request that
    begins in it and goes on past its end.
    """
    share = tl.maximum(tl.cdiv(tl.sum(tiles), shares), 1)
    listed, by_share = tl.arange(0, tiles.shape[0]), shares < requests
    passed = tl.where(by_share, ends <= (entry + 1) * share, listed < entry)
    request, begin = sharing.first_after(passed, tiles)
    first = begin // share
    parts = tl.cdiv(begin + tl.sum(tl.where(listed == request, tiles, 0)), share) - first
    is_cut = (parts > 1) & ((first == entry) | ~by_share)
    return tl.where(is_cut, request, 0), first, tl.where(is_cut, parts, 0)


@triton.jit(do_not_specialize=["requests", "window", "request_tokens", "parts"])
def merge(
    out, stride_out_token, stride_out_head, stride_out_dim,
    partial, stride_partial_token, stride_partial_head, stride_partial_segment,
    part_max, part_sum, stride_part_token, stride_part_head,
    starts, stride_starts, seq_lens, stride_seq_lens, requests, window,
    sinks, stride_sinks, parts, request_tokens,
    V_SIZE: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    KEYS: tl.constexpr, REQUESTS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With REQUESTS, `parts` counts the shares; else each token's segments."""
    head = tl.program_id(1).to(tl.int64)
    offs_dim = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    mask_dim = offs_dim < V_SIZE
    # The lengths were final before `attend` began, so they are read while it runs.
    if REQUESTS is None:
        token = tl.program_id(0).to(tl.int64)
        part_row, is_real = token, token < tl.load(starts + requests * stride_starts)
    else:
        tiles, ends = sharing.line_up(
            starts, stride_starts, seq_lens, stride_seq_lens, requests, window, KEYS, REQUESTS
        )
        entry, part_row = tl.program_id(0) // request_tokens, tl.program_id(0) % request_tokens
        request, first_share, parts = _cut_request(entry, requests, parts, tiles, ends)
        part_row = part_row.to(tl.int64)
        token = tl.load(starts + request * stride_starts) + part_row
        is_real = (parts > 0) & (token < tl.load(starts + (request + 1) * stride_starts))
    if not is_real:
        if tl.program_id(0) + head == 0:  # or this kernel could end before `attend` does
            follow_previous_kernel(HOPPER)
        return

    offs_part = part_row * stride_part_token + head * stride_part_head
    partial += part_row * stride_partial_token + head * stride_partial_head
    maximum = tl.full([], float("-inf"), tl.float32)
    exp_sum = tl.full([], 0, tl.float32)
    total = tl.full([COLUMNS], 0, tl.float32)
    for first_part in tl.range(0, parts, PARTS, num_stages=1):
        part = first_part + tl.arange(0, PARTS).to(tl.int64)
        mask_part = part < parts
        segment = part if REQUESTS is None else sharing.segment_of(first_share + part, part == 0)
        places = partial + segment[:, None] * stride_partial_segment + offs_dim[None, :]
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

    sink = None if sinks is None else tl.load(sinks + head * stride_sinks)
    result = normalise(total, maximum, exp_sum, sink).to(out.dtype.element_ty)
    out += token * stride_out_token + head * stride_out_head
    tl.store(out + offs_dim * stride_out_dim, result, mask=mask_dim)
