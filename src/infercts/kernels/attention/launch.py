"""Launches paged attention: one pass, or parts of the keys and their merge."""

from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import ceil_div, power_of_two_above, require_runnable
from infercts.kernels.attention.attend_kernel import attend
from infercts.kernels.attention.merge_kernel import merge
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.tiles import tiles_for
from infercts.kernels.attention.validate import validate
from infercts.protocol import AttentionBatch, Scoring

_WARP_ELEMENTS, _LEAST_COLUMNS = 1024, 16  # of a merge
_CARD_ELEMENTS = 2**20  # what all its programs can hold at once
_MERGE_REGISTERS = 128  # with fewer, its loads wait for one another
_LEAST_MERGED, _MOST_MERGED = 16, 256  # parts at a time
_LEAST_LINE = 32  # of requests; a narrower one would be no faster, and one more build
_LONGEST_WINDOW = 2**30  # beyond any context, and small enough for the kernel's 32-bit positions


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    batch: AttentionBatch,
    scoring: Scoring,
    step: Plan | None = None,
) -> None:
    """Causal attention of q [T, Hq, Dk] over caches [pages, page size, Hkv, Dk | Dv], into out.

    Rows past the last request are left alone. Nothing is allocated and the host never waits, so
    a step can be captured in a graph. With no plan it runs in one pass.
    """
    validate(q, k_cache, v_cache, out, batch, scoring, step)
    require_runnable(q)
    plan = step or Plan()
    tokens, query_heads, k_size = q.shape
    _, page_size, kv_heads, v_size = v_cache.shape
    requests, group = batch.seq_lens.shape[0], query_heads // kv_heads
    request_tokens = int(min(batch.max_query_len, tokens))
    if request_tokens == 0 or requests == 0:
        return

    tiles = tiles_for(q, k_cache, v_cache, batch, plan.target)
    one_block_each = request_tokens * group <= tiles.rows
    if plan.shares:
        blocks, parts = ceil_div(request_tokens * group, tiles.rows), plan.shares
        line = max(_LEAST_LINE, power_of_two_above(requests))
    else:
        blocks = requests if one_block_each else tokens * group // tiles.rows + requests
        line, parts = None, plan.scratch.segments if plan.scratch else 1
    window = None if scoring.window is None else int(min(scoring.window, _LONGEST_WINDOW))
    outputs = out, *out.stride(), *_scratch_arguments(plan.scratch)
    lengths = *_with_stride(batch.query_start_loc), *_with_stride(batch.seq_lens)
    attend[blocks, kv_heads, parts](
        q, *q.stride(), k_cache, *k_cache.stride(), v_cache, *v_cache.stride(), *outputs, *lengths,
        batch.block_table, *batch.block_table.stride(), requests, int(one_block_each),
        float(scoring.scale), window,
        None if scoring.softcap is None else float(scoring.softcap),
        *_with_stride(scoring.sinks), scoring.k_descale, scoring.v_descale,
        GROUP=group, PAGE=page_size, K_SIZE=k_size, V_SIZE=v_size,
        ROWS=tiles.rows, KEYS=tiles.keys,
        K_MAIN=tiles.k_main, K_TAIL=tiles.k_tail, V_WIDTH=tiles.v_width, REQUESTS=line,
        num_warps=tiles.warps, num_stages=tiles.stages, **hopper.launch_options(),
    )  # fmt: skip
    if plan.scratch is None:
        return

    rows, usual_parts = tokens, parts
    if plan.shares:
        rows, usual_parts = min(requests, parts) * request_tokens, ceil_div(parts, requests) + 1
    wanted = min(usual_parts, parts, ceil_div(_CARD_ELEMENTS, rows * query_heads * v_size))
    at_once = min(max(power_of_two_above(wanted), _LEAST_MERGED), _MOST_MERGED)
    columns = min(power_of_two_above(v_size), max(_LEAST_COLUMNS, _WARP_ELEMENTS // at_once))
    merge[rows, query_heads, ceil_div(v_size, columns)](
        *outputs, *lengths, requests, window, *_with_stride(scoring.sinks), parts, request_tokens,
        V_SIZE=v_size, PARTS=at_once, COLUMNS=columns, KEYS=line and tiles.keys, REQUESTS=line,
        num_warps=ceil_div(at_once * columns, _WARP_ELEMENTS),
        **hopper.launch_options(_MERGE_REGISTERS),
    )  # fmt: skip


def _scratch_arguments(scratch: Scratch | None) -> tuple[object, ...]:
    if scratch is None:
        return None, 0, 0, 0, None, None, 0, 0
    statistics = scratch.maximum, scratch.exp_sum, *scratch.maximum.stride()[:2]
    return scratch.output, *scratch.output.stride()[:3], *statistics


def _with_stride(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return vector, 0 if vector is None else vector.stride(0)
