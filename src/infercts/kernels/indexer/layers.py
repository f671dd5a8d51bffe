"""Launches the logits, and the layers that select from them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import Operands, ceil_div, require, require_runnable
from infercts.kernels.device import is_cdna
from infercts.kernels.indexer.candidates_kernel import list_candidates, mark_candidates
from infercts.kernels.indexer.logits_kernel import score
from infercts.kernels.indexer.plan import GatherLists, Launch, Plan, wide_heads
from infercts.kernels.indexer.schedule import KEYS
from infercts.kernels.indexer.topk import launch_topk
from infercts.kernels.indexer.validate import INT32, Pages, check_selection, check_step, strides_of
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Selection
from infercts.targets import Target

Role = Literal["dense", "source", "consumer"]
_PROGRAM_CANDIDATES, _SWEEP = 512, 1024
# Triton divides NVIDIA's stages between the block table's loads and the pages'.
_NVIDIA_STAGES, _AMD_STAGES = 5, 2
_WARPS, _CROWDED_HEADS = 4, 128


def _warps(target: Target, heads: int) -> int:
    """NVIDIA's other cards keep unpacked queries in registers, which Hopper need not.

    The count decides the order of the heads' sum, so Hopper's portable twin must get the same.
    """
    in_registers = not (target.fp4_dot == "scaled" or target.is_amd or target.arch == "sm_90")
    return 2 * _WARPS if in_registers and heads >= _CROWDED_HEADS else _WARPS


def _padded_heads(target: Target, heads: int, head_size: int) -> int:
    """CDNA4's FP4 instructions are 16 columns by 128 dimensions, and 32 by 64."""
    needs_32 = target.is_amd and target.fp4_dot == "scaled" and head_size < 128
    return max(wide_heads(heads), 32 * needs_32)


@dataclass(frozen=True)
class _Step:
    queries: IndexerQueries
    cache: Tensor
    pages: Pages
    batch: IndexerBatch
    plan: Plan

    def __post_init__(self) -> None:
        require(isinstance(self.plan, Plan), "step must be what plan_indexer returned")
        shape = tuple(self.queries.weights.shape)
        require(
            shape == self.plan.shape,
            f"step was planned for (rows, heads) = {self.plan.shape}, not {shape}",
        )
        require_runnable(self.cache)

    def score(
        self, launch: Launch, out: Tensor, role: str = "dense", blocks: Tensor | None = None
    ) -> None:
        queries, rows, lists, target = self.queries, launch.rows, launch.lists, self.plan.target
        values, weights = queries.values[rows], queries.weights[rows]
        scales = None if queries.scales is None else queries.scales[rows]
        table = lists.slots if lists else self.batch.block_table
        ends = lists.columns if lists else self.batch.ends[rows]
        heads = weights.shape[1]
        padded_heads = _padded_heads(target, heads, self.pages.head_size)
        score[(len(launch.schedule),)](
            values, *values.stride(), scales, *strides_of(scales), weights, *weights.stride(),
            self.cache.view(self.pages.dtype), self.cache.stride(0),
            table, *table.stride(), ends, *ends.stride(),
            launch.schedule, out, *out.stride(), blocks, 0 if blocks is None else blocks.stride(0),
            heads, SIZE=self.pages.head_size, ENTRIES=self.pages.entries,
            TILE=self.pages.tile, SCALED=target.fp4_dot == "scaled", ROLE=role,
            BLOCK=self.plan.pool[1] if self.plan.pool and role != "dense" else 1,
            ROWS=launch.unit_rows, WIDE_HEADS=padded_heads, KEYS=KEYS,
            num_warps=_warps(target, launch.unit_rows * padded_heads),
            num_stages=_AMD_STAGES if target.is_amd else _NVIDIA_STAGES, **hopper.launch_options(),
        )  # fmt: skip

    def list_candidates(self, rows: slice, lists: GatherLists, chosen: Tensor, block: int) -> None:
        (count, pool), ends, table = chosen.shape, self.batch.ends[rows], self.batch.block_table
        together = max(1, _PROGRAM_CANDIDATES // pool)
        list_candidates[(ceil_div(count, together),)](
            chosen, *chosen.stride(), ends, *ends.stride(), lists.requests, table, *table.stride(),
            lists.starts, lists.slots, lists.columns, count, block, self.pages.entries,
            POOL=pool, ROWS=together,
            num_warps=4 if pool <= _PROGRAM_CANDIDATES else 8,
        )  # fmt: skip

    def mark_candidates(self, rows: slice, marks: Tensor, chosen: Tensor, block: int) -> None:
        (count, pool), ends = chosen.shape, self.batch.ends[rows]
        together = max(1, _PROGRAM_CANDIDATES // pool)
        mark_candidates[(ceil_div(count, together),)](
            chosen, *chosen.stride(), ends, *ends.stride(), marks, marks.stride(0), count, block,
            POOL=pool, ROWS=together, SWEEP=max(1, _SWEEP // together), CDNA=is_cdna(),
        )  # fmt: skip


def indexer_logits(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    step: Plan,
) -> None:
    """Each row's logits into out [T, width]. Columns past a row's end are left alone."""
    operands = Operands()
    pages = check_step(operands, queries, cache, layout, batch)
    operands.check("out", out, "tokens, width", (torch.float32,))
    width = batch.max_seq_len // batch.ratio
    require(out.shape[1] >= width, f"out has {out.shape[1]} columns, but max_seq_len needs {width}")
    work = _Step(queries, cache, pages, batch, step)
    for launch in step.whole:
        work.score(launch, out[launch.rows])


def indexer_layer(
    queries: IndexerQueries,
    cache: Tensor,
    layout: PageLayout,
    out: Tensor,
    batch: IndexerBatch,
    selection: Selection,
    role: Role,
    step: Plan,
) -> None:
    """Each row's k best entries into out [T or more, k]. A source also writes the candidates."""
    operands = Operands()
    pages = check_step(operands, queries, cache, layout, batch)
    check_selection(operands, selection, pages)
    operands.check("out", out, "rows of out, k", INT32)
    tokens, candidates, block = len(batch.ends), selection.candidates, selection.block
    require(
        len(out) >= tokens and out.shape[1] == selection.k,
        f"out must be at least {tokens} rows of k = {selection.k}, not {list(out.shape)}",
    )
    require(
        role in ("dense", "source", "consumer"),
        f"role must be 'dense', 'source' or 'consumer', not {role!r}",
    )
    work = _Step(queries, cache, pages, batch, step)
    if role == "dense":
        for launch in step.whole:
            logits, _, shortlists = step.scratch(launch)
            work.score(launch, logits)
            launch_topk(logits, batch.ends[launch.rows], out[launch.rows], shortlists)
    else:
        require(
            candidates is not None and step.pool == (candidates.shape[1], block),
            f"a {role} needs candidates, in the selection that its step was planned for",
        )
        assert candidates is not None
        (_source if role == "source" else _consume)(work, out, candidates, block)
    if step.padding.start < tokens:
        out[step.padding].fill_(-1)


def _source(work: _Step, out: Tensor, candidates: Tensor, block: int) -> None:
    plan = work.plan
    for launch in plan.whole:
        (logits, maxima, shortlists), ends = plan.scratch(launch), work.batch.ends[launch.rows]
        work.score(launch, logits, "source", maxima)
        launch_topk(logits, ends, out[launch.rows], shortlists)
        launch_topk(maxima, ends, candidates[launch.rows], shortlists, per_score=block)
    plan.lists_built = False


def _consume(work: _Step, out: Tensor, candidates: Tensor, block: int) -> None:
    plan = work.plan
    for launch in plan.consuming:
        (logits, marks, shortlists), rows = plan.scratch(launch), launch.rows
        if lists := launch.lists:
            if not plan.lists_built:
                work.list_candidates(rows, lists, candidates[rows], block)
            work.score(launch, logits, "gather")
            launch_topk(
                logits, lists.columns, out[rows], shortlists, starts=lists.starts, block=block
            )
        else:
            work.mark_candidates(rows, marks, candidates[rows], block)
            work.score(launch, logits, "masked", marks)
            launch_topk(logits, work.batch.ends[rows], out[rows], shortlists, masked=True)
    plan.lists_built = True
