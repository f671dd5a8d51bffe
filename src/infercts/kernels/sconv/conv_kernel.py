# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated, misc"
"""A tile of tokens by channels: store the inputs in the state, then convolve.

A tap inside this step comes from x and an earlier one from the state. So no program reads a slot
that the launch writes, and prefill, decode and speculation share one path.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel


@triton.jit(do_not_specialize=["tokens", "stride_table_request"])
def convolve(
    x, stride_x_token, stride_x_channel, weight, stride_weight_channel, stride_weight_tap,
    state, stride_state_page, stride_state_head, stride_state_slot, stride_state_column,
    out, stride_out_token, stride_out_channel,
    positions, stride_positions, slots, stride_slots,
    seq_idx, stride_seq_idx, query_start, stride_query_start,
    table, stride_table_request, stride_table_page, tokens, first_column,
    ALL_CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, TAPS: tl.constexpr,
    SILU: tl.constexpr, RESIDUAL: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    blocks: tl.constexpr = (ALL_CHANNELS + CHANNELS - 1) // CHANNELS
    first_token = (tl.program_id(0) // blocks * TOKENS).to(tl.int64)
    offs_token = first_token + tl.arange(0, TOKENS)[:, None]
    offs_channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    mask_token = offs_token < tokens
    mask_channel = offs_channel < ALL_CHANNELS
    slot = tl.load(slots + offs_token * stride_slots, mask=mask_token, other=-1)
    position = tl.load(positions + offs_token * stride_positions, mask=mask_token, other=0)
    request = tl.load(seq_idx + offs_token * stride_seq_idx, mask=mask_token, other=0)
    first_row = tl.load(query_start + offs_token * stride_query_start, mask=mask_token, other=0)
    is_real = slot >= 0

    head = (offs_channel // WIDTH).to(tl.int64)
    column = (first_column + offs_channel % WIDTH).to(tl.int64)
    state += head * stride_state_head + column * stride_state_column
    x += offs_channel.to(tl.int64) * stride_x_channel
    weight += offs_channel.to(tl.int64) * stride_weight_channel
    table += request.to(tl.int64) * stride_table_request

    # These loads wait for no other. Rows of other requests are replaced afterwards.
    values, factors = (), ()
    for tap in tl.static_range(TAPS):
        row = offs_token - (TAPS - 1 - tap)
        mask = mask_token & (row >= 0) & mask_channel
        values += (tl.load(x + row * stride_x_token, mask=mask, other=0.0),)
        factors += (tl.load(weight, mask=mask_channel, other=0.0),)
        weight += stride_weight_tap
    own = values[TAPS - 1]

    # Most tiles of a prefill lie so deep in one request that they need no state.
    last_token = tl.minimum(first_token + TOKENS, tokens) - 1
    last_start = tl.load(query_start + last_token * stride_query_start)
    if (last_start > first_token - (TAPS - 1)) | (tl.load(slots + last_token * stride_slots) < 0):
        mended = ()
        for tap in tl.static_range(TAPS - 1):
            earlier = position.to(tl.int32) - (TAPS - 1 - tap)
            in_step = offs_token - (TAPS - 1 - tap) >= first_row
            in_state = is_real & (earlier >= 0) & ~in_step
            page = tl.load(table + earlier // PAGE * stride_table_page, mask=in_state, other=0)
            offs_state = page.to(tl.int64) * stride_state_page
            offs_state += (earlier % PAGE).to(tl.int64) * stride_state_slot
            from_step = tl.where(in_step, values[tap], 0.0)
            mended += (tl.load(state + offs_state, mask=in_state & mask_channel, other=from_step),)
        values = mended + (own,)  # noqa: RUF005 (Triton has no unpacking)

    total = tl.full([TOKENS, CHANNELS], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        total += values[tap].to(tl.float32) * factors[tap]
    total = tl.where(is_real, total, 0.0)  # a padding row's x may be NaN
    if SILU:
        total = total / (1 + tl.exp(-total))
    if RESIDUAL:
        total += own
    offs_slot = slot // PAGE * stride_state_page + slot % PAGE * stride_state_slot
    tl.store(state + offs_slot, own, mask=is_real & mask_channel)
    tl.store(
        out + offs_token * stride_out_token + offs_channel.to(tl.int64) * stride_out_channel,
        total.to(out.dtype.element_ty),
        mask=mask_token & mask_channel,
    )
