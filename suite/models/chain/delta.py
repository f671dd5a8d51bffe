"""The links of the delta rule and its convolution."""

import torch

from infercts import Gates, SlotBatch
from suite.common.batching import int32
from suite.delta.expected import expected_of_convolution, expected_of_rule


def delta_rule(chain, part, x, b, a):
    """From the convolution's input [T, channels]."""
    (key_heads, heads), (key_size, size), pool = part.heads, part.head_size, chain.tokens + 2
    batch = SlotBatch(
        query_start_loc=chain.given("query_start_loc", int32(range(chain.tokens + 1))),
        slots=chain.given("slots", 1 + chain.draws.permutation(pool - 1)[:-1, None].int()),
    )
    history = chain.given(
        "history", chain.normal(pool, part.channels, part.taps - 1), writable=True
    )
    weight = chain.given("taps", chain.normal(part.channels, part.taps) / 2)
    convolved = chain.rows("convolved", part.channels)

    def judge_convolution(x, weight, bias, state, got, batch, activation):
        rounds = "16-bit-products" in chain.roundings("causal_conv")
        arguments = x, weight, bias, history.before, batch, activation, rounds
        return expected_of_convolution(*arguments).check(got, state)

    needs = chain.needs({"decode": True, "silu": True}, {"channels": x.width, "taps": part.taps})
    arguments = x, weight, None, history, convolved, batch, "silu"
    chain.call(
        "convolution", "causal_conv", needs, *arguments, judge=judge_convolution, out=convolved
    )

    is_fp32, context = part.state_dtype == "float32", chain.context("delta_rule")
    old = chain.normal(pool, heads, size, key_size, dtype=is_fp32 and torch.float32) / 4
    state, out = chain.given("state", old, writable=True), chain.rows(part.name, heads * size)
    q, k, v = convolved.split(key_heads * key_size, key_heads * key_size, heads * size)
    per_head = (chain.given(it, chain.normal(heads).float() - 1) for it in ("a_log", "dt_bias"))
    gates = Gates(*per_head, scale=key_size**-0.5)

    def call(*arguments):
        return context.backend.delta_rule(*arguments[: 9 + (arguments[9] is not None)])

    def judge(q, k, v, a, b, state, got, batch, gates):
        return expected_of_rule(q, k, v, a, b, old, batch, gates).check(got, state)

    needs = chain.needs(
        {"decode": True, "16-bit-state": not is_fp32},
        {"heads": heads, "key_heads": key_heads, "group": heads // key_heads, "slots": 1},
        head_size=size if size == key_size else part.head_size,
    )
    inputs = q.heads(key_heads), k.heads(key_heads), v.heads(heads), a, b
    chain.call(
        *(part.name, "delta_rule", needs, *inputs, state, out.heads(heads), batch, gates),
        call=call,
        planner=("plan_delta", inputs[2], batch),
        judge=judge,
        out=out.heads(heads),
    )
    return out
