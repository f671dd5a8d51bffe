"""Launches paged attention: one pass, or segments and their merge."""

from torch import Tensor

from infercts.kernels.arguments import ceil_div, power_of_two_above, require_runnable
from infercts.kernels.attention.attend_kernel import attend
from infercts.kernels.attention.merge_kernel import merge
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.tiles import choose_tiles
from infercts.kernels.attention.validate import validate
from infercts.protocol import AttentionBatch, Scoring

_MERGE_ELEMENTS = 2048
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
    if tokens == 0 or requests == 0:
        return

    request_rows = int(min(batch.max_query_len, tokens)) * group
    tiles = choose_tiles(request_rows, k_size, v_size, k_cache.element_size() == 1, plan.target)
    one_block_each = request_rows <= tiles.rows
    blocks = requests if one_block_each else tokens * group // tiles.rows + requests
    scratch, sinks = plan.scratch, scoring.sinks
    destination: tuple[object, ...]
    if scratch is None:
        segments = 1
        destination = (out, *out.stride()[:2], 0, out.stride(2), None, None, 0, 0)
    else:
        segments, sinks = scratch.segments, None  # the merge counts them
        statistics = scratch.maximum, scratch.exp_sum, *scratch.maximum.stride()[:2]
        destination = (scratch.output, *scratch.output.stride(), *statistics)
    attend[blocks, kv_heads, segments](
        q, *q.stride(), k_cache, *k_cache.stride(), v_cache, *v_cache.stride(), *destination,
        batch.query_start_loc, *batch.query_start_loc.stride(),
        batch.seq_lens, *batch.seq_lens.stride(),
        batch.block_table, *batch.block_table.stride(), requests, int(one_block_each),
        float(scoring.scale),
        None if scoring.window is None else int(min(scoring.window, _LONGEST_WINDOW)),
        None if scoring.softcap is None else float(scoring.softcap),
        *_with_stride(sinks), scoring.k_descale, scoring.v_descale,
        GROUP=group, PAGE=page_size, K_SIZE=k_size, V_SIZE=v_size,
        ROWS=tiles.rows, KEYS=tiles.keys,
        K_MAIN=tiles.k_main, K_TAIL=tiles.k_tail, V_WIDTH=tiles.v_width,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if scratch is not None:
        _merge(out, scratch, batch.query_start_loc, scoring.sinks)


def _merge(out: Tensor, scratch: Scratch, starts: Tensor, sinks: Tensor | None) -> None:
    tokens, heads, v_size = out.shape
    segments = power_of_two_above(scratch.segments)
    columns = min(power_of_two_above(v_size), max(8, _MERGE_ELEMENTS // segments))
    merge[tokens, heads, ceil_div(v_size, columns)](
        out, *out.stride(), scratch.output, *scratch.output.stride()[:3],
        scratch.maximum, scratch.exp_sum, *scratch.maximum.stride()[:2],
        starts, (starts.shape[0] - 1) * starts.stride(0), *_with_stride(sinks), scratch.segments,
        V_SIZE=v_size, SEGMENTS=segments, COLUMNS=columns,
    )  # fmt: skip


def _with_stride(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return vector, 0 if vector is None else vector.stride(0)
