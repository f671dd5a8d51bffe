# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Merges the segments of one (token, head), for one slice of V's columns."""

import triton
import triton.language as tl

from infercts.kernels.attention.attend_kernel import normalise


@triton.jit(do_not_specialize=["offs_last_start"])
def merge(
    out, stride_out_token, stride_out_head, stride_out_dim,
    partial, stride_partial_token, stride_partial_head, stride_partial_segment,
    part_max, part_sum, stride_part_token, stride_part_head,
    starts, offs_last_start, sinks, stride_sinks, segments,
    V_SIZE: tl.constexpr, SEGMENTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    offs_dim = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    offs_segment = tl.arange(0, SEGMENTS).to(tl.int64)
    mask_dim = offs_dim < V_SIZE
    mask_segment = offs_segment < segments

    # No load waits for another: what is stale is dropped afterwards.
    is_real = token < tl.load(starts + offs_last_start)
    offs_part = token * stride_part_token + head * stride_part_head + offs_segment
    maxima = tl.load(part_max + offs_part, mask=mask_segment, other=float("-inf"))
    exp_sums = tl.load(part_sum + offs_part, mask=mask_segment, other=0.0)
    partial += token * stride_partial_token + head * stride_partial_head
    totals = tl.load(
        partial + offs_segment[:, None] * stride_partial_segment + offs_dim[None, :],
        mask=mask_segment[:, None] & mask_dim[None, :],
        other=0.0,
    )

    maximum = tl.max(maxima, 0)
    has_keys = maxima > float("-inf")
    weight = tl.where(has_keys, tl.exp2(maxima - maximum), 0.0)
    total = tl.sum(tl.where(has_keys[:, None], totals * weight[:, None], 0.0), 0)
    exp_sum = tl.sum(exp_sums * weight, 0)
    if sinks is not None:
        total = normalise(total, maximum, exp_sum, tl.load(sinks + head * stride_sinks))
    else:
        total = normalise(total, maximum, exp_sum, None)
    out += token * stride_out_token + head * stride_out_head
    tl.store(
        out + offs_dim * stride_out_dim, total.to(out.dtype.element_ty), mask=mask_dim & is_real
    )
