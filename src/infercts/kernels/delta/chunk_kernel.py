# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""Prefill, first half: all that a chunk needs which does not depend on the state.

With G the log decay since the chunk began, D = exp(G_i - G_j), and A the part of
beta D (k k^T) below the diagonal, it leaves for each chunk and head:

- two matrices: (I + A)^-1 beta, which turns misses into corrections, and scale D (q k^T);
- four factors for each token, which hold the decays and the lengths of q and k.
"""

import triton
import triton.language as tl

from infercts.kernels.delta.gates_kernel import inverse_length, log_decay, write_strength
from infercts.kernels.delta.tiles_kernel import first_tile, request_of_tile
from infercts.kernels.hopper import follow_previous_kernel

MATRICES, FACTORS = tl.constexpr(2), tl.constexpr(4)
_FORGOTTEN = tl.constexpr(-88.0)  # a stronger gate adds nothing but rounding error to the sums


@triton.jit
def _inverse(lower, i, j, TOKENS: tl.constexpr):
    """(I + lower)^-1, from diagonal blocks that double in size.

    No entry of a block's inverse passes 1, so fp16 holds it. The powers of `lower` that a series
    would take grow like binomial coefficients when keys repeat.
    """
    negated, apart = (-lower).to(tl.float16), i ^ j
    inverse = tl.where(apart == 1, negated, (i == j).to(tl.float16))
    for level in tl.static_range(1, TOKENS.bit_length() - 1):
        joined = tl.dot(tl.dot(inverse, negated).to(tl.float16), inverse)
        inverse = tl.where(apart >> level == 1, joined.to(tl.float16), inverse)
    return inverse


@triton.jit(
    do_not_specialize=[
        "stride_a_token", "stride_a_head", "stride_b_token", "stride_b_head", "stride_a_log",
        "stride_dt_bias", "stride_starts", "requests", "heads", "group",
    ],
    do_not_specialize_on_alignment=["a", "b", "a_log", "dt_bias", "starts"],
)  # fmt: skip
def prepare_chunks(
    q, stride_q_token: tl.int64, stride_q_head: tl.int64,
    k, stride_k_token: tl.int64, stride_k_head: tl.int64,
    a, stride_a_token: tl.int64, stride_a_head: tl.int64,
    b, stride_b_token: tl.int64, stride_b_head: tl.int64,
    a_log, stride_a_log: tl.int64, dt_bias, stride_dt_bias: tl.int64, starts, stride_starts,
    matrices, factors, scale, requests, heads, group,
    KEY_DIM: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    chunk, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    request = request_of_tile(chunk, starts, stride_starts, requests, TOKENS)
    start = tl.load(starts + request * stride_starts)
    end = tl.load(starts + (request + 1) * stride_starts)
    first = start + (chunk - first_tile(request, start, TOKENS)) * TOKENS
    if first >= end:
        return
    offs, offs_key = tl.arange(0, TOKENS), tl.arange(0, KEYS)[None, :]
    token, i, j = first + offs, offs[:, None], offs[None, :]
    mask_token = token < end
    mask = mask_token[:, None] & (offs_key < KEY_DIM)
    q += head // group * stride_q_head + token[:, None] * stride_q_token + offs_key
    k += head // group * stride_k_head + token[:, None] * stride_k_token + offs_key
    q, k = tl.load(q, mask=mask, other=0.0), tl.load(k, mask=mask, other=0.0)
    a = tl.load(a + head * stride_a_head + token * stride_a_token, mask=mask_token, other=0.0)
    b = tl.load(b + head * stride_b_head + token * stride_b_token, mask=mask_token, other=0.0)
    a_log, dt_bias = tl.load(a_log + head * stride_a_log), tl.load(dt_bias + head * stride_dt_bias)

    gate = tl.where(mask_token, tl.maximum(log_decay(a, a_log, dt_bias), _FORGOTTEN), 0.0)
    total = tl.cumsum(gate, 0)
    whole, strength = tl.min(total), write_strength(b)
    q_factor, k_factor = inverse_length(q, 1) * scale, inverse_length(k, 1)
    factors += tl.program_id(0).to(tl.int64) * (FACTORS * TOKENS) + offs
    tl.store(factors, tl.exp(total) * k_factor)
    tl.store(factors + TOKENS, tl.exp(total) * q_factor)
    tl.store(factors + 2 * TOKENS, tl.exp(whole - total) * k_factor)
    tl.store(factors + 3 * TOKENS, tl.exp(total))

    decay = tl.where(i >= j, tl.exp(total[:, None] - total[None, :]), 0.0) * k_factor[None, :]
    matrices += tl.program_id(0).to(tl.int64) * (MATRICES * TOKENS * TOKENS) + i * TOKENS + j
    tl.store(matrices + TOKENS * TOKENS, tl.dot(q, k.T) * decay * q_factor[:, None])
    lower = tl.where(i > j, tl.dot(k, k.T) * decay * (strength * k_factor)[:, None], 0.0)
    tl.store(matrices, _inverse(lower, i, j, TOKENS) * strength[None, :])
