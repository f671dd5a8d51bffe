"""Launches paged attention: one pass, or parts of the keys and their merge."""

import torch
import triton.language as tl
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import ceil_div, power_of_two_above, require_runnable
from infercts.kernels.attention import sweep_kernel
from infercts.kernels.attention.attend_kernel import attend
from infercts.kernels.attention.merge_kernel import merge
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.kernels.attention.shares import MOST_REQUESTS
from infercts.kernels.attention.tiles import tiles_for
from infercts.kernels.attention.validate import validate
from infercts.protocol import AttentionBatch, Scoring

_WARP_ELEMENTS, _LEAST_COLUMNS = 1024, 16  # of a merge
_CARD_ELEMENTS = 2**20  # what all its programs can hold at once
_MERGE_REGISTERS = 128  # with fewer, its loads wait for one another
_LEAST_MERGED, _MOST_MERGED = 8, 256  # parts at a time
_CUT_PROGRAMS = 16  # that merge the rows of a block, for each cut in it
_LINES = 32, 128, MOST_REQUESTS  # of requests; each is one more build, and the first fits a warp
_LONGEST_SPAN = 2**30  # beyond any context, and small enough for the kernel's 32-bit positions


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

    tiles = tiles_for(q, k_cache, v_cache, batch, plan.target, plan.small_tiles)
    request_rows, all_rows = request_tokens * group, tokens * group
    one_block_each = request_rows <= tiles.rows
    if plan.shares:
        # Only requests with more than one block can be off the line.
        full_blocks = 0 if one_block_each else all_rows // tiles.rows
        programs, segments = plan.shares + full_blocks + min(requests, full_blocks), 1
        line = next(length for length in _LINES if requests <= length)
    else:
        programs = requests if one_block_each else all_rows // tiles.rows + requests
        line, segments = None, plan.scratch.segments if plan.scratch else 1
    lined_rows = tiles.rows if line and not one_block_each else None
    # Optional inputs are switched at run time, since each variant of a kernel is one more build.
    unused = batch.seq_lens.view(torch.float32)
    outputs = out, *out.stride(), *_scratch_arguments(plan.scratch, unused)
    sinks = (unused, 0, 0) if scoring.sinks is None else (*_with_stride(scoring.sinks), 1)
    lengths = *_with_stride(batch.query_start_loc), *_with_stride(batch.seq_lens), requests
    span = int(min(scoring.window or scoring.chunk or _LONGEST_SPAN, _LONGEST_SPAN))
    reach = span, int(scoring.chunk is not None)
    switches: list[object] = [*reach, group, *sinks[1:]]
    if line and tiles.rows <= 32 and hopper.is_active():
        # A split decode can take as little as 13 µs, so it is worth a build of its own.
        switches = [None if span == _LONGEST_SPAN else span, *map(tl.constexpr, switches[1:])]
    jobs, many_blocks = programs * kv_heads, 2 * (plan.shares or 0) // plan.rounds
    kernel, run, launched, warps = attend, sweep_kernel.run, jobs, tiles.warps
    if plan.target and tiles.slots and hopper.runs_gluon():
        from infercts.kernels.attention import hopper_sweep_kernel  # the interpreter has no Gluon

        kernel, run, warps = hopper_sweep_kernel.attend, hopper_sweep_kernel.run, tiles.fetchers
        if plan.tickets is not None and segments == 1:
            launched = min(jobs, plan.target.compute_units)
    kernel[launched, segments](
        q, *q.stride(), k_cache, *k_cache.stride(), v_cache, *v_cache.stride(), *outputs,
        *lengths, sinks[0], *switches, batch.block_table, *batch.block_table.stride(),
        batch.seq_lens if plan.tickets is None else plan.tickets, jobs, kv_heads,
        plan.shares or 0, many_blocks, int(one_block_each), int(plan.scratch is not None),
        float(scoring.scale), scoring.softcap and float(scoring.softcap),
        scoring.q_descale, scoring.k_descale, scoring.v_descale,
        PAGE=page_size, K_SIZE=k_size, V_SIZE=v_size, ROWS=tiles.rows, KEYS=tiles.keys,
        K_MAIN=tiles.k_main, K_TAIL=tiles.k_tail, V_WIDTH=tiles.v_width,
        PAIRS=tiles.pairs, REQUESTS=line, BLOCKS=lined_rows is not None,
        Q_SLOTS=tiles.q_slots, SLOTS=tiles.slots, RUN=run,
        num_warps=warps, num_stages=tiles.stages, **hopper.launch_options(tiles.registers),
    )  # fmt: skip
    if plan.scratch is None:
        return

    parts = plan.shares or segments
    if not plan.shares:
        entries, entry_programs, usual_parts = all_rows, 1, parts
    elif one_block_each:
        entries, entry_programs = min(requests, parts), request_rows
        usual_parts = ceil_div(parts, requests) + 1
    else:
        entries, entry_programs, usual_parts = parts, _CUT_PROGRAMS, 1
    row_programs = entries * entry_programs
    wanted = min(usual_parts, parts, ceil_div(_CARD_ELEMENTS, row_programs * kv_heads * v_size))
    at_once = min(max(power_of_two_above(wanted), _LEAST_MERGED), _MOST_MERGED)
    columns = min(power_of_two_above(v_size), max(_LEAST_COLUMNS, _WARP_ELEMENTS // at_once))
    merge[row_programs, kv_heads, ceil_div(v_size, columns)](
        *outputs, *lengths, *reach, *sinks, parts, many_blocks, group, entry_programs,
        V_SIZE=v_size, PARTS=at_once, COLUMNS=columns,
        ROWS=lined_rows, KEYS=line and tiles.keys, REQUESTS=line,
        num_warps=ceil_div(at_once * columns, _WARP_ELEMENTS),
        **hopper.launch_options(_MERGE_REGISTERS),
    )  # fmt: skip


def _scratch_arguments(scratch: Scratch | None, unused: Tensor) -> tuple[object, ...]:
    if scratch is None:
        return unused, 0, 0, 0, unused, unused, 0, 0
    statistics = scratch.maximum, scratch.exp_sum, *scratch.maximum.stride()[:2]
    return scratch.output, *scratch.output.stride()[:3], *statistics


def _with_stride(vector: Tensor) -> tuple[Tensor, int]:
    return vector, vector.stride(0)
