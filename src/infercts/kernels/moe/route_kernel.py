# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Scores a few tokens' logits, and takes their best experts one after another."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel

_BARRED = tl.constexpr(-(2**31))  # below the key of any number


@triton.jit
def _keys(values):
    """Integers in the order of the values. NaN ranks as minus infinity."""
    bits = tl.where(values == values, values, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _value(keys):
    return tl.where(keys < 0, keys ^ 0x7FFFFFFF, keys).to(tl.float32, bitcast=True)


@triton.jit
def _best(keys, places, AXIS: tl.constexpr):
    """The largest key, and the first place that has it."""
    best = tl.max(keys, AXIS, keep_dims=True)
    first = tl.min(tl.where(keys == best, places, 2**30), AXIS, keep_dims=True)
    return best, first


@triton.jit
def _scores(z, score):
    if score == 0:
        s = tl.exp(z - tl.max(z, 1, keep_dims=True))
        s /= tl.sum(s, 1, keep_dims=True)
    elif score == 1:
        s = 1 / (1 + tl.exp(-z))
    else:
        # log(1 + t) by its series where t is small, since the sum would lose t's digits.
        t = tl.exp(-tl.abs(z))
        series = t * (1 - t * (1 / 2 - t * (1 / 3 - t / 4)))
        s = tl.sqrt(
            tl.maximum(z, 0, tl.PropagateNan.ALL) + tl.where(t < 1 / 64, series, tl.log(1 + t))
        )
    return s


@triton.jit
def _in_best_groups(keys, has_bias, groups, kept_groups, GROUPS: tl.constexpr):
    by_group = keys.reshape(keys.shape[0], GROUPS, keys.shape[1] // GROUPS)
    member = tl.arange(0, by_group.shape[2])[None, None, :]
    rank, first = _best(by_group, member, 2)
    if has_bias:
        second = tl.max(tl.where(member == first, _BARRED, by_group), 2, keep_dims=True)
        rank = _keys(_value(rank) + _value(second))
    number = tl.arange(0, GROUPS)[None, :, None]
    rank = tl.where(number < groups, rank, _BARRED)
    for _ in range(kept_groups):
        rank = tl.where(number == _best(rank, number, 1)[1], _BARRED, rank)
    return tl.where(rank == _BARRED, by_group, _BARRED).reshape(keys.shape)


@triton.jit(
    do_not_specialize=[
        *("logits", "stride_logits_token", "stride_logits_expert", "bias", "stride_bias"),
        *("padding", "stride_padding", "ids", "stride_ids_token", "stride_ids_choice"),
        *("weights", "stride_weights_token", "stride_weights_choice", "has_bias", "has_padding"),
        *("tokens", "groups", "members", "kept_groups", "chosen", "score", "renormalize"),
    ]
)
def choose(
    logits, stride_logits_token: tl.int64, stride_logits_expert: tl.int64,
    bias, stride_bias: tl.int64, has_bias, padding, stride_padding: tl.int64, has_padding,
    ids, stride_ids_token: tl.int64, stride_ids_choice: tl.int64,
    weights, stride_weights_token: tl.int64, stride_weights_choice: tl.int64,
    tokens, groups, members, kept_groups, chosen, score, renormalize, scale,
    TOKENS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    follow_previous_kernel(HOPPER)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    place = tl.arange(0, GROUPS * MEMBERS)[None, :]
    expert = place // MEMBERS * members + place % MEMBERS
    exists = (place // MEMBERS < groups) & (place % MEMBERS < members)
    logits += token * stride_logits_token + expert * stride_logits_expert
    z = tl.load(logits, (token < tokens) & exists, other=-float("inf")).to(tl.float32)
    offset = tl.load(bias + expert * stride_bias, exists & (has_bias != 0), other=0.0)
    is_padding = tl.load(padding + token * stride_padding, (token < tokens) & (has_padding != 0), 0)
    s = _scores(z, score)
    keys = tl.where(exists, _keys(s + offset), _BARRED)
    if GROUPS > 1:
        keys = _in_best_groups(keys, has_bias, groups, kept_groups, GROUPS)

    choice = tl.full(keys.shape, -1, tl.int32)
    for turn in range(chosen):
        is_best = place == _best(keys, place, 1)[1]
        keys, choice = tl.where(is_best, _BARRED, keys), tl.where(is_best, turn, choice)
    weight = tl.where(choice >= 0, s, 0)
    if renormalize:
        total = tl.sum(weight, 1, keep_dims=True)
        weight /= tl.where(total == 0, 1, total)
    mask = (token < tokens) & (choice >= 0)
    ids += token * stride_ids_token + choice * stride_ids_choice
    weights += token * stride_weights_token + choice * stride_weights_choice
    tl.store(ids, tl.where(is_padding != 0, -1, expert), mask)
    tl.store(weights, tl.where(is_padding != 0, 0, weight * scale), mask)
