"""Checks the arguments of both operations. Nothing here reads a tensor's contents."""

import math
from numbers import Real

import torch
from torch import Tensor

from infercts.kernels.arguments import (
    FLOAT_TYPES,
    HALF_TYPES,
    Operands,
    require,
    require_count,
)
from infercts.protocol import Gates, SlotBatch

LARGEST_KEY = 256
MOST_TAPS = 16
MOST_VERIFIED = 64  # tokens of one request
_INT32 = (torch.int32,)


def _check_batch(operands: Operands, batch: SlotBatch, tokens: int) -> None:
    require(isinstance(batch, SlotBatch), f"batch must be a SlotBatch, not {type(batch).__name__}")
    operands.check("slots", batch.slots, "requests, slots of a request", _INT32)
    operands.check("query_start_loc", batch.query_start_loc, "requests + 1", _INT32)
    (requests, width), longest = batch.slots.shape, batch.max_query_len
    require(
        len(batch.query_start_loc) == requests + 1,
        f"query_start_loc has {len(batch.query_start_loc)} elements, but slots has {requests} "
        "requests, which need one more",
    )
    require(width > 0, "slots has no column")
    require_count("max_query_len", longest)
    require(
        batch.has_state is None or batch.accepted is None,
        "a step has either has_state, to prefill, or accepted, to verify, but not both",
    )
    if batch.has_state is not None:
        operands.check("has_state", batch.has_state, "requests", (torch.bool,))
    elif batch.accepted is not None:
        operands.check("accepted", batch.accepted, "requests", _INT32)
        require(
            longest <= MOST_VERIFIED,
            f"a verify step takes {MOST_VERIFIED} tokens a request at most, not {longest}",
        )
    else:
        require(
            longest <= 1,
            f"max_query_len is {longest}, but a step with neither has_state nor accepted decodes "
            "one token a request",
        )
    require(longest > 0 or not tokens * requests, "there are tokens, but max_query_len is 0")


def check_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates,
) -> None:  # fmt: skip
    operands = Operands()
    operands.check("q", q, "tokens, key heads, key size", HALF_TYPES)
    operands.check("k", k, "tokens, key heads, key size", (q.dtype,))
    operands.check("v", v, "tokens, value heads, value size", (q.dtype,))
    operands.check("a", a, "tokens, value heads", FLOAT_TYPES)
    operands.check("b", b, "tokens, value heads", FLOAT_TYPES)
    operands.check("state", state, "slots, value heads, value size, key size", FLOAT_TYPES)
    operands.check("out", out, "tokens, value heads, value size", (q.dtype,))
    require(isinstance(gates, Gates), f"gates must be a Gates, not {type(gates).__name__}")
    operands.check("a_log", gates.a_log, "value heads", (torch.float32,))
    operands.check("dt_bias", gates.dt_bias, "value heads", (torch.float32,))
    require(
        isinstance(gates.scale, Real) and math.isfinite(gates.scale),
        f"scale must be a finite number, not {gates.scale!r}",
    )
    _check_batch(operands, batch, len(q))
    (_, key_heads, key_dim), (_, heads, value_dim) = q.shape, v.shape
    require(
        0 < key_heads <= heads and heads % key_heads == 0,
        f"v has {heads} heads, which is not a positive multiple of q's {key_heads}",
    )
    require(
        0 < key_dim <= LARGEST_KEY and value_dim > 0,
        f"keys must have 1 to {LARGEST_KEY} elements and values at least 1, "
        f"not {key_dim} and {value_dim}",
    )
    require(
        batch.accepted is None or batch.max_query_len <= batch.slots.shape[1],
        f"verifying {batch.max_query_len} tokens takes as many slots a request, "
        f"but slots has {batch.slots.shape[1]}",
    )


def check_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, out: Tensor,
    batch: SlotBatch, activation: str | None,
) -> None:  # fmt: skip
    operands = Operands()
    operands.check("x", x, "tokens, channels", FLOAT_TYPES)
    operands.check("weight", weight, "channels, taps", FLOAT_TYPES)
    if bias is not None:
        operands.check("bias", bias, "channels", FLOAT_TYPES)
    operands.check("state", state, "slots, channels, columns", (x.dtype,))
    operands.check("out", out, "tokens, channels", (x.dtype,))
    _check_batch(operands, batch, len(x))
    require(activation in (None, "silu"), f"activation must be 'silu' or None, not {activation!r}")
    taps = weight.shape[1]
    require(2 <= taps <= MOST_TAPS, f"weight must have 2 to {MOST_TAPS} taps, not {taps}")
    drafts = 0 if batch.accepted is None else max(batch.max_query_len - 1, 0)
    require(
        state.shape[2] >= taps - 1 + drafts,
        f"state has {state.shape[2]} columns, but {taps} taps and {drafts} drafts need "
        f"{taps - 1 + drafts}",
    )
    require(
        x.numel() == 0 or out.data_ptr() != x.data_ptr(),
        "out cannot be x: later rows read x's earlier ones",
    )
