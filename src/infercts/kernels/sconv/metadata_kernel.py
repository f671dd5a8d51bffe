# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Each token's request and that request's first row, by binary search."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["requests", "first_leap", "actual", "padded"])
def fill_metadata(
    starts, stride_starts, seq_idx, stride_seq_idx, query_start, stride_query_start,
    requests, first_leap, actual, padded, TOKENS: tl.constexpr,
):  # fmt: skip
    offs_token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    is_real = offs_token < actual
    # Every leap that stays at or before the token is taken, which passes over empty requests.
    request = tl.full([TOKENS], 0, tl.int32)
    start = tl.full([TOKENS], 0, tl.int32)
    leap = first_leap
    while leap > 0:
        ahead = request + leap
        exists = is_real & (ahead < requests)
        ahead_start = tl.load(starts + ahead * stride_starts, mask=exists, other=0)
        taken = exists & (ahead_start <= offs_token)
        request = tl.where(taken, ahead, request)
        start = tl.where(taken, ahead_start, start)
        leap = leap // 2
    mask_token = offs_token < padded
    tl.store(seq_idx + offs_token * stride_seq_idx, request, mask=mask_token)
    tl.store(query_start + offs_token * stride_query_start, start, mask=mask_token)
