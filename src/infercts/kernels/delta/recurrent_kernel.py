# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""Token by token: a few rows of one head's state stay in registers while the tokens pass.

The rows of a state do not depend on each other, so no program reads what another writes.
"""

import triton
import triton.language as tl

from infercts.kernels.delta.gates_kernel import inverse_length, log_decay, write_strength
from infercts.kernels.hopper import follow_previous_kernel


@triton.jit
def _load_token(pointers, strides, token, is_real, mask_key, mask_value):
    return (
        tl.load(pointers[0] + token * strides[0], mask=is_real & mask_key, other=0.0),
        tl.load(pointers[1] + token * strides[1], mask=is_real & mask_key, other=0.0),
        tl.load(pointers[2] + token * strides[2], mask=is_real & mask_value, other=0.0),
        tl.load(pointers[3] + token * strides[3], mask=is_real, other=0.0),
        tl.load(pointers[4] + token * strides[4], mask=is_real, other=0.0),
    )


@triton.jit
def _advance(rows, inputs, a_log, dt_bias, scale):
    """All five sums are of what was loaded, so that none waits for another."""
    q, k, v, a, b = inputs
    q, k = q.to(tl.float32), k.to(tl.float32)
    q_factor, k_factor = inverse_length(q, None), inverse_length(k, None)
    by_key, by_query = tl.sum(rows * k, 1, keep_dims=True), tl.sum(rows * q, 1, keep_dims=True)
    decay = tl.exp(log_decay(a, a_log, dt_bias))
    written = (v.to(tl.float32) - decay * k_factor * by_key) * (write_strength(b) * k_factor)
    result = (decay * by_query + written * tl.sum(q * k)) * (q_factor * scale)
    return decay * rows + written * k, result


@triton.jit
def _pass_tokens(
    rows, first, span, sources, targets, gates, TOKENS: tl.constexpr, VERIFY: tl.constexpr
):
    """All their loads come first, so that the program waits for memory once."""
    start, end, source, slots, stride_slots_token = span
    pointers, strides, mask_key, mask_value = sources
    state, stride_state_slot, out, stride_out_token = targets
    loaded = ()
    for n in tl.static_range(TOKENS):
        is_real = first + n < end
        if VERIFY:
            slot = tl.load(slots + (first + n - start) * stride_slots_token, mask=is_real, other=0)
        else:
            slot = tl.where(first + n == end - 1, source, 0)
        inputs = _load_token(pointers, strides, first + n, is_real, mask_key, mask_value)
        loaded += ((slot, inputs),)
    for n in tl.static_range(TOKENS):
        slot, inputs = loaded[n]
        rows, result = _advance(rows, inputs, *gates)
        tl.store(state + slot * stride_state_slot, rows, mask=(slot > 0) & mask_value & mask_key)
        tl.store(out + (first + n) * stride_out_token, result, mask=(first + n < end) & mask_value)
    return rows


@triton.jit(
    do_not_specialize=[
        "stride_a_token", "stride_a_head", "stride_b_token", "stride_b_head", "stride_a_log",
        "stride_dt_bias", "stride_starts", "stride_slots_request", "stride_slots_token",
        "stride_has_state", "stride_accepted", "heads", "group",
    ],
    do_not_specialize_on_alignment=[
        "a", "b", "a_log", "dt_bias", "starts", "slots", "has_state", "accepted",
    ],
)  # fmt: skip
def recur(
    q, stride_q_token: tl.int64, stride_q_head: tl.int64, stride_q_dim,
    k, stride_k_token: tl.int64, stride_k_head: tl.int64, stride_k_dim,
    v, stride_v_token: tl.int64, stride_v_head: tl.int64, stride_v_dim,
    a, stride_a_token: tl.int64, stride_a_head: tl.int64,
    b, stride_b_token: tl.int64, stride_b_head: tl.int64,
    state, stride_state_slot: tl.int64, stride_state_head: tl.int64,
    stride_state_value: tl.int64, stride_state_key,
    out, stride_out_token: tl.int64, stride_out_head: tl.int64, stride_out_dim,
    a_log, stride_a_log: tl.int64, dt_bias, stride_dt_bias: tl.int64, starts, stride_starts,
    slots, stride_slots_request: tl.int64, stride_slots_token: tl.int64,
    has_state, stride_has_state: tl.int64, accepted, stride_accepted, scale, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    request, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    offs_value = (tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    offs_key = tl.arange(0, KEYS)[None, :].to(tl.int64)
    mask_value, mask_key = offs_value < VALUE_DIM, offs_key < KEY_DIM
    pointers = (
        q + head // group * stride_q_head + offs_key * stride_q_dim,
        k + head // group * stride_k_head + offs_key * stride_k_dim,
        v + head * stride_v_head + offs_value * stride_v_dim,
        a + head * stride_a_head,
        b + head * stride_b_head,
    )
    strides = stride_q_token, stride_k_token, stride_v_token, stride_a_token, stride_b_token
    state += head * stride_state_head + offs_value * stride_state_value
    state += offs_key * stride_state_key
    out += head * stride_out_head + offs_value * stride_out_dim
    slots += request * stride_slots_request
    a_log, dt_bias = tl.load(a_log + head * stride_a_log), tl.load(dt_bias + head * stride_dt_bias)

    follow_previous_kernel(HOPPER)
    start = tl.load(starts + request * stride_starts)
    end = tl.load(starts + (request + 1) * stride_starts)
    last_kept = 0 if accepted is None else tl.load(accepted + request * stride_accepted) - 1
    source = tl.load(slots + last_kept * stride_slots_token, mask=last_kept >= 0, other=0)
    resumes = source > 0
    if has_state is not None:
        resumes &= tl.load(has_state + request * stride_has_state)
    mask_state = resumes & mask_value & mask_key
    rows = tl.load(state + source * stride_state_slot, mask=mask_state, other=0.0).to(tl.float32)
    end = tl.where(source > 0, end, start)
    span = start, end, source, slots, stride_slots_token
    sources, gates = (pointers, strides, mask_key, mask_value), (a_log, dt_bias, scale)
    targets = state, stride_state_slot, out, stride_out_token
    if accepted is None and has_state is None:
        _pass_tokens(rows, start, span, sources, targets, gates, 1, False)
    else:
        for first in range(start, end, TOKENS):
            rows = _pass_tokens(
                rows, first, span, sources, targets, gates, TOKENS, has_state is None
            )
