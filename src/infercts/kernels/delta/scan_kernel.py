# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""Prefill, second half: some rows of one head's state pass through a request's chunks in order.

Only the state passes from one chunk to the next, so all other operands can be loaded ahead.
"""

import triton
import triton.language as tl

from infercts.kernels.delta.chunk_kernel import FACTORS, MATRICES
from infercts.kernels.delta.tiles_kernel import first_tile
from infercts.kernels.hopper import follow_previous_kernel


@triton.jit(
    do_not_specialize=[
        "stride_starts", "stride_slots_request", "stride_has_state", "heads", "group",
    ],
    do_not_specialize_on_alignment=["starts", "slots", "has_state"],
)  # fmt: skip
def scan_chunks(
    q, stride_q_token: tl.int64, stride_q_head: tl.int64,
    k, stride_k_token: tl.int64, stride_k_head: tl.int64,
    v, stride_v_token: tl.int64, stride_v_head: tl.int64,
    state, stride_state_slot: tl.int64, stride_state_head: tl.int64,
    stride_state_value: tl.int64,
    out, stride_out_token: tl.int64, stride_out_head: tl.int64,
    starts, stride_starts, slots, stride_slots_request: tl.int64,
    has_state, stride_has_state: tl.int64, matrices, factors, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    blocks: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    request, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    start = tl.load(starts + request * stride_starts)
    end = tl.load(starts + (request + 1) * stride_starts)
    slot = tl.load(slots + request * stride_slots_request)
    resumes = tl.load(has_state + request * stride_has_state)
    if (slot <= 0) | (start >= end):
        return
    offs_value = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    offs, offs_key = tl.arange(0, TOKENS), tl.arange(0, KEYS)[None, :]
    mask_value, mask_key = offs_value < VALUE_DIM, offs_key < KEY_DIM
    state += slot * stride_state_slot + head * stride_state_head
    offs_state = offs_value[:, None] * stride_state_value + offs_key
    mask_state = mask_value[:, None] & mask_key
    rows = tl.load(state + offs_state, mask=resumes & mask_state, other=0.0).to(tl.float32).T

    q += head // group * stride_q_head
    k += head // group * stride_k_head
    v += head * stride_v_head
    out += head * stride_out_head
    offs_matrix = offs[:, None] * TOKENS + offs[None, :]
    for chunk in tl.range(tl.cdiv(end - start, TOKENS), num_stages=STAGES):
        token = (start + chunk * TOKENS + offs)[:, None]
        mask_keys, mask_values = (token < end) & mask_key, (token < end) & mask_value[None, :]
        record = (first_tile(request, start, TOKENS) + chunk).to(tl.int64) * heads + head
        matrix = matrices + record * (MATRICES * TOKENS * TOKENS)
        factor = factors + record * (FACTORS * TOKENS)
        keys = tl.load(k + token * stride_k_token + offs_key, mask_keys, 0.0)
        queries = tl.load(q + token * stride_q_token + offs_key, mask_keys, 0.0)
        values = tl.load(v + token * stride_v_token + offs_value, mask_values, 0.0)
        inverse, scores = tl.load(matrix + offs_matrix), tl.load(matrix + TOKENS**2 + offs_matrix)
        on_read, on_result = tl.load(factor + offs), tl.load(factor + TOKENS + offs)
        on_write, decay = tl.load(factor + 2 * TOKENS + offs), tl.load(factor + 4 * TOKENS - 1)

        # In bf16 for fp16 too: q and k keep their lengths, so the other operands need the range.
        keys, queries, rounded = keys.to(tl.bfloat16), queries.to(tl.bfloat16), rows.to(tl.bfloat16)
        misses = values.to(tl.float32) - tl.dot(keys, rounded) * on_read[:, None]
        result = tl.dot(queries, rounded) * on_result[:, None]
        corrections = tl.dot(inverse, misses.to(tl.bfloat16))
        result = tl.dot(scores, corrections.to(tl.bfloat16), result).to(out.dtype.element_ty)
        tl.store(out + token * stride_out_token + offs_value, result, mask_values)
        rows = tl.dot(keys.T, (corrections * on_write[:, None]).to(tl.bfloat16), rows * decay)
    tl.store(state + offs_state, rows.T, mask=mask_state)
