"""Launches the latent family. Nothing is allocated, and the host never waits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import ceil_div, power_of_two_above, require, require_runnable
from infercts.kernels.latent import dense_kernel, sparse_kernel, sweep_kernel
from infercts.kernels.latent.merge_kernel import merge_pair, merge_parts
from infercts.kernels.latent.plan import Plan, plan_latent, plan_sparse, signature
from infercts.kernels.latent.tiles import FEWEST_ROWS, divisor, is_aligned, merge_tile
from infercts.kernels.latent.validate import check_dense, check_merge, check_results, check_sparse
from infercts.protocol import AttentionBatch, Keys, Scoring
from infercts.protocol.latent import VALUE_SIZE

_NO_WINDOW = 2**30  # beyond any context, and small enough for the kernel's 32-bit positions
_MERGED_ELEMENTS = 4096  # by one program
_MERGE_REGISTERS = 128  # with fewer, its loads wait for one another


def latent_attention(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: Tensor | None,
    batch: AttentionBatch,
    scoring: Scoring,
    step: Plan | None = None,
) -> None:
    """Causal attention of q [T, H, Dk] over cache [pages, page size, Dk], into out [T, H, 512].

    Rows past the last request are left alone. With no plan it runs in one pass.
    """
    check_results(check_dense(q, cache, batch, scoring), q, out, lse, scoring)
    plan = plan_latent(q, cache, batch, scoring, None) if step is None else step
    _check_plan(plan, "plan_latent", signature("dense", q, cache))
    require_runnable(q)
    starts, lengths, table = batch.query_start_loc, batch.seq_lens, batch.block_table
    if not (len(q) and len(lengths)):
        return
    heads, tiles, results = q.shape[1], plan.tiles, _results(out, lse, scoring, plan)
    block_heads, window = min(heads, tiles.rows), None
    if scoring.window or scoring.softcap:
        window = int(min(scoring.window or _NO_WINDOW, _NO_WINDOW))
    kernels, options = _kernels(dense_kernel, plan, q, out, cache)
    kernels.attend_dense[ceil_div(heads, block_heads), plan.parts](
        q, q.stride(), cache, cache.stride(), *results,
        *((starts, 0) if plan.cuts is None else (plan.cuts, 1)),
        starts, starts.stride(0), lengths, lengths.stride(0), len(lengths),
        table, *table.stride(), *divisor(cache.shape[1]),
        float(scoring.scale), scoring.k_descale, window,
        float(scoring.softcap or 0), heads, block_heads, **options,
    )  # fmt: skip
    if plan.cuts is not None:
        _merge(results, out, plan, starts[-1:], tiles.rows // block_heads)


def sparse_attention(
    q: Tensor,
    sources: Sequence[Keys],
    out: Tensor,
    lse: Tensor | None,
    scoring: Scoring,
    step: Plan | None = None,
) -> None:
    """Each row of q [T, H, Dk] attends to the keys that it lists in the sources, in one softmax."""
    check_results(check_sparse(q, sources, scoring), q, out, lse, scoring)
    plan = plan_sparse(q, sources, scoring, None) if step is None else step
    _check_plan(plan, "plan_sparse", signature(sources[0].format, q, sources[0].cache))
    require_runnable(q)
    (tokens, heads, _), results = q.shape, _results(out, lse, scoring, plan)
    if not tokens:
        return
    kernels, options = _kernels(sparse_kernel, plan, q, out, *(s.cache for s in sources))
    kernels.attend_sparse[tokens * ceil_div(heads, plan.tiles.rows), plan.parts](
        q, q.stride(), *results,
        *_source(sources[0], True), *_source(sources[-1], len(sources) > 1),
        float(scoring.scale), scoring.k_descale, heads, plan.parts,
        FORMAT=sources[0].format, **options,
    )  # fmt: skip
    if plan.parts > 1:
        _merge(results, out, plan, None, 1)


def merge_attention(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor | None = None
) -> None:
    """Of two results [T, H, D] over disjoint keys. `out` may be `a`."""
    check_merge(a, a_lse, b, b_lse, out, lse)
    require_runnable(a)
    tokens, heads, size = a.shape
    columns = power_of_two_above(size)
    rows = _MERGED_ELEMENTS // columns
    if tokens * heads:
        merge_pair[(ceil_div(tokens * heads, rows),)](
            a, a.stride(), a_lse, *a_lse.stride(), b, b.stride(), b_lse, *b_lse.stride(),
            out, out.stride(), lse, *((0, 0) if lse is None else lse.stride()),
            tokens * heads, heads, size, ROWS=rows, COLUMNS=columns, **hopper.launch_options(),
        )  # fmt: skip


def _kernels(portable: Any, plan: Plan, *tensors: Tensor) -> tuple[Any, dict[str, object]]:
    """The module that has the step's kernel, and that kernel's options."""
    loop: Any = sweep_kernel
    kernels, tiles = portable, plan.tiles
    tensors += () if plan.partial is None else (plan.partial,)
    if tiles.rows > FEWEST_ROWS and hopper.runs_gluon() and all(map(is_aligned, tensors)):
        from infercts.kernels.latent import hopper_sweep_kernel  # the interpreter has no Gluon

        kernels = loop = hopper_sweep_kernel
        tiles = replace(tiles, warps=8)  # it starts 8 more itself
    functions = {"INDICES": loop.indices, "SWEEP": loop.sweep, "STORE": loop.store}
    return kernels, functions | tiles.arguments() | hopper.launch_options()


def _check_plan(plan: Plan, planner: str, wanted: tuple[object, ...]) -> None:
    require(isinstance(plan, Plan), f"step must be None or come from {planner}")
    require(plan.made_for == wanted, f"the plan was made for {plan.made_for}, and not for {wanted}")


def _source(keys: Keys, is_used: bool) -> tuple[object, ...]:
    cache, slots, lengths = keys.cache, keys.slots, keys.lengths
    lists = slots, *slots.stride(), slots.shape[1] * is_used, lengths, lengths.stride(0)
    # Wrapped, so that AMD's compiler does not give a small cache another kind of pointer than a
    # large one: Triton 3.6 cannot choose between the two kinds.
    return triton.reinterpret(cache, cache.dtype), cache.stride(), *divisor(cache.shape[1]), *lists


def _results(out: Tensor, lse: Tensor | None, scoring: Scoring, plan: Plan) -> tuple[object, ...]:
    """What a step lacks gets a pointer that is never followed: None would be another build."""
    unused, sinks = triton.reinterpret(out, torch.float32), scoring.sinks
    return (
        out,
        out.stride(),
        *((unused, 0, 0, 0) if lse is None else (lse, *lse.stride(), 1)),
        *((unused, 0, 0) if sinks is None else (sinks, sinks.stride(0), 1)),
        *((unused, unused) if plan.partial is None else (plan.partial, plan.statistics)),
    )


def _merge(
    results: tuple[object, ...], out: Tensor, plan: Plan, real_tokens: Tensor | None, stride: int
) -> None:
    """`stride` is the tokens in a slot of a dense step's scratch."""
    tokens, heads, _ = out.shape
    at_once, parts, columns = merge_tile(tokens * heads, plan.parts)
    merge_parts[tokens * ceil_div(heads, at_once), VALUE_SIZE // columns](
        *results, plan.cuts, real_tokens, heads, plan.parts, stride,
        HEADS=at_once, PARTS=parts, COLUMNS=columns, **hopper.launch_options(_MERGE_REGISTERS),
    )  # fmt: skip
