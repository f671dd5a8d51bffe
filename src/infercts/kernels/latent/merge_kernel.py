# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Merges results over disjoint keys: the parts that a step left in scratch, or any two."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.latent.softmax_kernel import VALUE_SIZE, conclude


@triton.jit(
    do_not_specialize=[
        "lse", "stride_lse_token", "stride_lse_head", "has_lse", "sinks", "stride_sinks",
        "has_sinks", "statistics", "cuts", "real_tokens", "heads", "parts", "block_tokens",
    ]
)  # fmt: skip
def merge_parts(
    out, out_strides,
    lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks,
    partial, statistics, cuts, real_tokens, heads, parts, block_tokens,
    HEADS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Some heads and columns of one token. Without `cuts`, each token has `parts` parts."""
    blocks = tl.cdiv(heads, HEADS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)).to(tl.int64)
    offs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    follow_previous_kernel(HOPPER)
    if cuts is None:
        first_row = token * parts
    else:
        first_row, parts = tl.load(cuts + 2 * token).to(tl.int64), tl.load(cuts + 2 * token + 1)
        if (token >= tl.load(real_tokens)) | (parts == 1):
            return

    maximum = tl.full([HEADS], float("-inf"), tl.float32)
    exp_sum = tl.full([HEADS], 0, tl.float32)
    total = tl.full([HEADS, COLUMNS], 0, tl.float32)
    for first_part in tl.range(0, parts, PARTS, num_stages=1):
        part = first_part + tl.arange(0, PARTS)[None, :]
        # A dense task's later parts are in the first slots of the shares that follow.
        later = part if cuts is None else tl.maximum(2 * part - 1, 0) * block_tokens
        row = (first_row + later) * heads + head[:, None]
        mask = (part < parts) & (head < heads)[:, None]
        places = partial + row[:, :, None] * VALUE_SIZE + offs[None, None, :]
        totals = tl.load(places, mask=mask[:, :, None], other=0.0)
        maxima = tl.load(statistics + 2 * row, mask=mask, other=float("-inf"))
        exp_sums = tl.load(statistics + 2 * row + 1, mask=mask, other=0.0)
        raised = tl.maximum(maximum, tl.max(maxima, 1))
        shift = tl.where(raised > float("-inf"), raised, 0.0)
        weight, decay = tl.exp2(maxima - shift[:, None]), tl.exp2(maximum - shift)
        total = total * decay[:, None] + tl.sum(totals * weight[:, :, None], 1)
        exp_sum = exp_sum * decay + tl.sum(exp_sums * weight, 1)
        maximum = raised

    has_lse *= (tl.program_id(1) == 0).to(tl.int32)
    extras = lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks
    result = total * conclude(maximum, exp_sum, token, head, head < heads, extras)[:, None]
    places = _cells(out, out_strides, token, head, offs)
    tl.store(places, result.to(out.dtype.element_ty), mask=(head < heads)[:, None])


@triton.jit
def _cells(tensor, strides, token, head, offs):
    return (tensor + token * strides[0] + head * strides[1])[:, None] + offs[None, :] * strides[2]


@triton.jit(
    do_not_specialize=[
        "stride_a_token", "stride_a_head", "stride_b_token", "stride_b_head", "stride_lse_token",
        "stride_lse_head", "rows", "heads",
    ]
)  # fmt: skip
def merge_pair(
    a, a_strides, a_lse, stride_a_token, stride_a_head,
    b, b_strides, b_lse, stride_b_token, stride_b_head,
    out, out_strides, lse, stride_lse_token, stride_lse_head, rows, heads, size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A side with no keys may hold anything, NaN included."""
    follow_previous_kernel(HOPPER)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, exists = row // heads, row % heads, row < rows
    offs = tl.arange(0, COLUMNS).to(tl.int64)
    mask = exists[:, None] & (offs < size)[None, :]
    a_log = tl.load(a_lse + token * stride_a_token + head * stride_a_head, mask=exists, other=0.0)
    b_log = tl.load(b_lse + token * stride_b_token + head * stride_b_head, mask=exists, other=0.0)
    a_part = tl.load(_cells(a, a_strides, token, head, offs), mask=mask, other=0.0)
    b_part = tl.load(_cells(b, b_strides, token, head, offs), mask=mask, other=0.0)

    maximum = tl.maximum(a_log, b_log)
    shift = tl.where(maximum > float("-inf"), maximum, 0.0)
    a_weight, b_weight = tl.exp(a_log - shift), tl.exp(b_log - shift)
    both = a_weight + b_weight
    result = tl.where(a_log[:, None] == float("-inf"), 0.0, a_part * (a_weight / both)[:, None])
    result += tl.where(b_log[:, None] == float("-inf"), 0.0, b_part * (b_weight / both)[:, None])
    tl.store(
        _cells(out, out_strides, token, head, offs), result.to(out.dtype.element_ty), mask=mask
    )
    if lse is not None:
        tl.debug_barrier()  # it may be a_lse, which other warps read
        lse += token * stride_lse_token + head * stride_lse_head
        tl.store(lse, shift + tl.log(both), mask=exists)
