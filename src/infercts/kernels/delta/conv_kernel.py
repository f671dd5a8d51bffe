# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""A tile of one request's tokens by channels.

Only a request's first tile reaches back into the state, so that tile also shifts it.
"""

import triton
import triton.language as tl

from infercts.kernels.barrier import memory_barrier
from infercts.kernels.delta.tiles_kernel import first_tile, request_of_tile
from infercts.kernels.hopper import follow_previous_kernel


@triton.jit
def _inputs_at(position, mask, x, stride_x_token, history, stride_column, resumes):
    """Position 0 is the request's first in this step. `history` is where that would lie."""
    old = tl.load(history + position * stride_column, mask & (position < 0) & resumes, 0.0)
    return tl.load(x + position * stride_x_token, mask & (position >= 0), old)


@triton.jit(
    do_not_specialize=[
        "stride_starts", "stride_slots_request", "stride_has_state", "stride_accepted", "requests",
    ],
    do_not_specialize_on_alignment=["starts", "slots", "has_state", "accepted"],
)  # fmt: skip
def convolve_and_shift(
    x, stride_x_token: tl.int64, stride_x_channel,
    weight, stride_weight_channel: tl.int64, stride_weight_tap: tl.int64, bias, stride_bias,
    state, stride_state_slot: tl.int64, stride_state_channel, stride_state_column: tl.int64,
    out, stride_out_token: tl.int64, stride_out_channel,
    starts, stride_starts, slots, stride_slots_request: tl.int64,
    has_state, stride_has_state: tl.int64, accepted, stride_accepted, requests, channels,
    TAPS: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr, CDNA: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(channels, CHANNELS)
    tile = tl.program_id(0) // blocks
    offs_channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    mask_channel, offs_channel = offs_channel < channels, offs_channel.to(tl.int64)
    weights = ()
    for tap in tl.static_range(TAPS):
        offs_weight = offs_channel * stride_weight_channel + tap * stride_weight_tap
        weights += (tl.load(weight + offs_weight, mask_channel, 0.0).to(tl.float32),)
    total = tl.zeros([TOKENS, CHANNELS], tl.float32)
    if bias is not None:
        total += tl.load(bias + offs_channel * stride_bias, mask_channel, 0.0).to(tl.float32)

    follow_previous_kernel(HOPPER)
    request, resumes = tile, True  # outside a prefill, one tile holds a whole request
    if has_state is not None:
        request = request_of_tile(tile, starts, stride_starts, requests, TOKENS)
        resumes = tl.load(has_state + request * stride_has_state)
    start = tl.load(starts + request * stride_starts)
    count = tl.load(starts + (request + 1) * stride_starts) - start
    slot = tl.load(slots + request * stride_slots_request)
    first = 0 if has_state is None else (tile - first_tile(request, start, TOKENS)) * TOKENS
    if (slot <= 0) | (first >= count):
        return
    x += start * stride_x_token + offs_channel * stride_x_channel
    out += start * stride_out_token + offs_channel * stride_out_channel
    state += slot * stride_state_slot + offs_channel * stride_state_channel
    position = first + tl.arange(0, TOKENS)[:, None]
    mask = (position < count) & mask_channel
    if first > 0:
        for tap in tl.static_range(TAPS):
            inputs = tl.load(x + (position - (TAPS - 1 - tap)) * stride_x_token, mask, 0.0)
            total += inputs.to(tl.float32) * weights[tap]
    else:
        history, kept = state + (TAPS - 1) * stride_state_column, TAPS - 1
        if accepted is not None:
            history += (tl.load(accepted + request * stride_accepted) - 1) * stride_state_column
            kept = TAPS - 2 + count
        sources = x, stride_x_token, history, stride_state_column, resumes
        for tap in tl.static_range(TAPS):
            inputs = _inputs_at(position - (TAPS - 1 - tap), mask, *sources)
            total += inputs.to(tl.float32) * weights[tap]
        column = tl.arange(0, COLUMNS)[:, None]
        mask_state = (column < kept) & mask_channel
        shifted = _inputs_at(count - kept + column, mask_state, *sources)
        memory_barrier(CDNA)
        tl.store(state + column * stride_state_column, shifted, mask_state)
    if SILU:
        total = total / (1 + tl.exp(-total))
    tl.store(out + position * stride_out_token, total, mask)
