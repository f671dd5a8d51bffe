# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""Token by token: a few rows of one head's state stay in registers while the tokens pass.

The rows of a state do not depend on each other, so no program reads what another writes.

A tile is [LANES, ROWS // LANES, KEYS], where LANES is the rows that the warps load at once. With a
copy of q and k for each of those, all operands share one layout.
"""

import triton
import triton.language as tl

from infercts.kernels.delta.gates_kernel import inverse_length, log_decay, write_strength
from infercts.kernels.hopper import fetch_into_cache, follow_previous_kernel

_FETCHED_BITS = tl.constexpr(512)  # for each hint to Hopper's L2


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
    q_factor, k_factor = inverse_length(q, 2)[:, :, None], inverse_length(k, 2)[:, :, None]
    by_key, by_query = tl.sum(rows * k, 2, keep_dims=True), tl.sum(rows * q, 2, keep_dims=True)
    decay = tl.exp(log_decay(a, a_log, dt_bias))
    written = (v.to(tl.float32) - decay * k_factor * by_key) * (write_strength(b) * k_factor)
    result = (decay * by_query + written * tl.sum(q * k, 2, keep_dims=True)) * (q_factor * scale)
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


@triton.jit
def _guess(place, count):
    """An index that the kernel before may still be writing, so it must not stay in L1."""
    return tl.minimum(tl.maximum(tl.load(place, volatile=True), 0), count - 1)


@triton.jit
def _fetch_rows(first, rows, stride_row, stride_column,
                COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    """A tile of ROWS by WIDTH, into L2. Rows and columns past the end repeat the last."""
    STEP: tl.constexpr = min(WIDTH, _FETCHED_BITS // first.dtype.element_ty.primitive_bitwidth)
    at = tl.arange(0, ROWS * WIDTH // STEP) * STEP
    row, column = tl.minimum(at // WIDTH, rows - 1), tl.minimum(at % WIDTH, COLUMNS - 1)
    fetch_into_cache(first + row * stride_row + column.to(tl.int64) * stride_column, True)


@triton.jit(
    do_not_specialize=[
        "stride_a_token", "stride_a_head", "stride_b_token", "stride_b_head", "stride_a_log",
        "stride_dt_bias", "stride_starts", "stride_slots_request", "stride_slots_token",
        "stride_has_state", "stride_accepted", "heads", "group", "tokens", "states", "columns",
        "first_wave",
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
    tokens, states, columns, first_wave,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, TOKENS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    request, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    first_row, lane = tl.program_id(0) % blocks * ROWS, tl.arange(0, LANES)[:, None, None]
    offs_value = tl.arange(0, ROWS // LANES)[None, :, None] * LANES + lane
    offs_value = (first_row + offs_value).to(tl.int64)
    offs_key = (tl.arange(0, KEYS)[None, None, :] + 0 * lane).to(tl.int64)
    mask_value, mask_key = offs_value < VALUE_DIM, offs_key < KEY_DIM
    q, k = q + head // group * stride_q_head, k + head // group * stride_k_head
    v, a, b = v + head * stride_v_head, a + head * stride_a_head, b + head * stride_b_head
    strides = stride_q_token, stride_k_token, stride_v_token, stride_a_token, stride_b_token
    state += head * stride_state_head
    slots += request * stride_slots_request
    a_log, dt_bias = tl.load(a_log + head * stride_a_log), tl.load(dt_bias + head * stride_dt_bias)
    if HOPPER and tl.program_id(0) < first_wave:  # these wait for the kernel before anyway
        token, column = _guess(starts + request * stride_starts, tokens), 0
        if accepted is not None:
            fetch_into_cache(slots, HOPPER)
            column = tl.maximum(_guess(accepted + request * stride_accepted, columns + 1) - 1, 0)
        likely = state + _guess(slots + column * stride_slots_token, states) * stride_state_slot
        _fetch_rows(
            likely + first_row * stride_state_value, VALUE_DIM - first_row, stride_state_value,
            stride_state_key, KEY_DIM, ROWS, KEYS,
        )  # fmt: skip
        if first_row == 0:  # fetches of one line wait for each other
            inputs, steps = (q, k, v, a, b), (stride_q_dim, stride_k_dim, stride_v_dim, 0, 0)
            for n in tl.static_range(5):
                _fetch_rows(
                    inputs[n] + token * strides[n], tokens - token, strides[n], steps[n],
                    VALUE_DIM if n == 2 else KEY_DIM, 1 if accepted is None else 4, KEYS,
                )  # fmt: skip
    q, k = q + offs_key * stride_q_dim, k + offs_key * stride_k_dim
    pointers = q, k, v + offs_value * stride_v_dim, a, b
    state += offs_value * stride_state_value + offs_key * stride_state_key
    out += head * stride_out_head + offs_value * stride_out_dim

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
