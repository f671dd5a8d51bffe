"""What paged attention requires of its arguments."""

import math
from numbers import Real

import torch
from torch import Tensor

from infercts.errors import InputError
from infercts.kernels.arguments import HALF_TYPES, Operands, require, require_count
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.tiles import block_tokens
from infercts.protocol import AttentionBatch, Scoring

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def validate(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    plan: Plan | None,
) -> None:
    operands = Operands()
    validate_inputs(operands, q, k_cache, v_cache, batch, scoring)
    out_types = HALF_TYPES if q.dtype in FP8_TYPES else (q.dtype,)
    operands.check("out", out, "tokens, query heads, V head size", out_types)
    if plan is not None:
        require(
            isinstance(plan, Plan),
            f"step must be None or come from plan_attention, not {type(plan).__name__}",
        )
        if plan.tickets is not None:
            operands.check("the plan's tickets", plan.tickets, "one", (torch.int32,))
        if plan.scratch is not None:
            tokens, group = len(q), q.shape[1] // k_cache.shape[2]
            if plan.shares:
                tokens = block_tokens(min(tokens, batch.max_query_len), group)
            _validate_scratch(operands, plan.scratch, tokens, out.shape[2])


def validate_inputs(
    operands: Operands,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
) -> None:
    operands.check("q", q, "tokens, query heads, K head size", (*HALF_TYPES, *FP8_TYPES))
    cache_types = (q.dtype,) if q.dtype in FP8_TYPES else (q.dtype, *FP8_TYPES)
    cache_dims = "pages, page size, KV heads"
    operands.check("k_cache", k_cache, f"{cache_dims}, K head size", cache_types)
    operands.check("v_cache", v_cache, f"{cache_dims}, V head size", (k_cache.dtype,))
    require(
        0 not in (*q.shape[1:], *v_cache.shape[1:]), "head counts and sizes, and pages, cannot be 0"
    )
    require(
        q.shape[1] % k_cache.shape[2] == 0,
        f"q's {q.shape[1]} heads are not a multiple of the {k_cache.shape[2]} KV heads",
    )
    _validate_batch(operands, batch)
    _validate_scoring(operands, scoring)


def _validate_batch(operands: Operands, batch: AttentionBatch) -> None:
    operands.check("seq_lens", batch.seq_lens, "requests", (torch.int32,))
    operands.check("block_table", batch.block_table, "requests, table width", (torch.int32,))
    operands.check("query_start_loc", batch.query_start_loc, "requests + 1", (torch.int32,))
    requests, starts = batch.seq_lens.shape[0], batch.query_start_loc.shape[0]
    require(
        starts == requests + 1,
        f"query_start_loc has {starts} elements, but {requests} requests need {requests + 1}",
    )
    require_count("max_query_len", batch.max_query_len)


def _validate_scoring(operands: Operands, scoring: Scoring) -> None:
    scale, softcap = scoring.scale, scoring.softcap
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        raise InputError(f"scale must be a finite number, not {scale!r}")
    if softcap is not None and not (isinstance(softcap, Real) and 0 < softcap < math.inf):
        raise InputError(f"softcap must be a positive number, or None for no cap, not {softcap!r}")
    for name, span in ("window", scoring.window), ("chunk", scoring.chunk):
        if span is not None:
            require_count(name, span, least=1)
    require(None in (scoring.window, scoring.chunk), "a layer has a window or a chunk, not both")
    if scoring.sinks is not None:
        operands.check("sinks", scoring.sinks, "query heads", (torch.float32,))
    for name in "q_descale", "k_descale", "v_descale":
        if (descale := getattr(scoring, name)) is not None:
            is_scalar = isinstance(descale, Tensor) and descale.numel() == 1
            require(is_scalar, f"{name} must be a tensor of one element, or None")
            operands.check(name, descale.view(1), "one", (torch.float32,))


def _validate_scratch(operands: Operands, scratch: Scratch, tokens: int, v_size: int) -> None:
    dims, fp32 = "scratch rows, query heads, segments", (torch.float32,)
    operands.check("the plan's output scratch", scratch.output, f"{dims}, scratch width", fp32)
    operands.check("the plan's maximum scratch", scratch.maximum, dims, fp32)
    operands.check("the plan's exp-sum scratch", scratch.exp_sum, dims, fp32)
    require(
        scratch.rows >= tokens and scratch.output.shape[3] >= v_size,
        f"the plan has scratch for {scratch.rows} tokens of head size {scratch.output.shape[3]}, "
        f"but the step has {tokens} of {v_size}",
    )
    require(
        scratch.maximum.stride() == scratch.exp_sum.stride()
        and scratch.maximum.stride(2) == scratch.output.stride(3) == 1,
        "the plan's scratch must be dense in its last dimension, with maximum and exp-sum alike",
    )
