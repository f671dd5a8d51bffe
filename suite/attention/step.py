"""Lays a problem out as one engine step."""

import copy
import dataclasses

import torch
from msgspec import structs

from infercts import AttentionBatch, Planning, Scoring
from infercts.harness.cases.checks import assert_within
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.attention.caches import place_caches
from suite.attention.case import LONGEST_VERIFY
from suite.common.batching import (
    int32,
    padding_rows,
    placing,
    request_ids,
    starts_of,
)
from suite.common.drawing import Draws
from suite.common.paging import assign_pages, locate_positions, share_first_pages


def attention_steps(stage, problem, context):
    step = AttentionStep(stage, problem, context)
    if problem.case.window_before:
        local = copy.copy(step)  # another layer of the same step
        changes = {"window": problem.case.window_before, "chunk": None, "scale": 2 * problem.scale}
        local.scoring = dataclasses.replace(step.scoring, **changes)
        yield local
    yield step


class AttentionCall(Step):
    """A subclass gives it q, k_cache, v_cache, out, batch and scoring."""

    def __init__(self, stage, case, context):
        self._stage, self._case, self._context = stage, case, context

    def plan(self):
        case, target = self._case, self._context.target
        target = structs.replace(target, compute_units=case.units or target.compute_units)
        planning = Planning(target, self._stage.workspace(), case.splits)
        arguments = self.q, self.k_cache, self.v_cache, self.batch, self.scoring, planning
        return self._context.hook("plan_attention", *arguments)

    def launch(self, plan):
        arguments = self.q, self.k_cache, self.v_cache, self.out, self.batch, self.scoring, plan
        self._context.backend.paged_attention(*arguments)


class AttentionStep(AttentionCall):
    def __init__(self, stage, problem, context):
        super().__init__(stage, problem.case, context)
        self._problem = problem
        case, draws = problem.case, Draws(problem.seed)
        ids = request_ids(stage, len(case.requests))
        # An idle request may still have a context. The first one here does.
        idle = [(0, int(row == 0)) for row in range(len(ids))]
        real = [(new, case.forgotten + keys) for new, keys in case.requests]
        requests = [idle[row] if n is None else real[n] for row, n in enumerate(ids)]
        new_tokens, lengths = ([request[part] for request in requests] for part in (0, 1))
        self.k_cache, self.v_cache, table = self._fill_caches(draws, ids, requests)

        loose = Condition.PADDING in stage
        longest_query, spare_rows = case.longest_query, padding_rows(stage, draws)
        if loose and case.fills_graph:
            spare_rows = len(ids) * longest_query - sum(new_tokens)
        elif loose and longest_query not in (1, LONGEST_VERIFY):  # the kind of step stays the same
            longest_query += 1

        padding = stage.blank((spare_rows, *problem.q[0].shape[1:]), problem.q[0].dtype)
        self.q = stage.input("q", torch.cat([*problem.q, padding]), **placing(case, "q"))
        out_shape = *self.q.shape[:2], case.sizes[1]
        self.out = stage.output("out", out_shape, problem.dtype, **placing(case, "out"))
        self.batch = AttentionBatch(
            query_start_loc=stage.input("query_start_loc", starts_of(new_tokens)),
            seq_lens=stage.input("seq_lens", int32(lengths)),
            block_table=stage.input("block_table", table),
            max_query_len=longest_query,
            max_seq_len=table.shape[1] * case.page_size if loose else max(lengths),
        )
        self.scoring = Scoring(
            scale=problem.scale,
            window=case.window,
            softcap=case.softcap,
            sinks=None if problem.sinks is None else stage.constant("sinks", problem.sinks),
            k_descale=self._scalar("k_descale", problem.k_descale),
            v_descale=self._scalar("v_descale", problem.v_descale),
            q_descale=self._scalar("q_descale", problem.q_descale),
            chunk=case.chunk,
        )
        # The same requests in reverse, with nothing cached.
        self.other_contents = {
            "query_start_loc": starts_of(new_tokens[::-1]),
            "seq_lens": int32(new_tokens[::-1]),
            "block_table": table.flip(0),
        }
        # A layer's constants, which some kernels take from the host.
        for name in "q_descale", "k_descale", "v_descale":
            if (descale := getattr(problem, name)) is not None:
                self.other_contents[name] = descale[None]

    def _scalar(self, name, value):
        return None if value is None else self._stage.constant(name, value[None])[0]

    def _fill_caches(self, draws, ids, requests):
        """Only keys that some query sees are written. All else is blank."""
        stage, problem, case = self._stage, self._problem, self._case
        spans = [
            range(case.first_visible(keys - new), keys) if new else range(0)
            for new, keys in requests
        ]
        table, pages = assign_pages(stage, draws, spans, case.page_size)
        share_first_pages(table, ids, case.shared_prefix // case.page_size)
        pools = []
        for stored, size in zip((problem.k, problem.v), case.sizes, strict=True):
            pool = stage.blank((pages, case.page_size, case.heads[1], size), problem.cache_dtype)
            for row, request, span in zip(table, ids, spans, strict=True):
                if span:
                    rows = stored[request][span.start - case.forgotten :].view(torch.uint8)
                    pool.view(torch.uint8)[locate_positions(row, span, case.page_size)] = rows
            pools.append(pool)
        pack = getattr(self._context.backend, "pack_kv_cache", None)
        k_cache, v_cache, first_page = place_caches(stage, case, *pools, pack)
        return k_cache, v_cache, table + first_page

    def check(self, _):
        """Rows past the last request are unspecified."""
        scoring = self.scoring
        want, bound = self._problem.answer(scoring.scale, scoring.window, scoring.chunk)
        got = self._stage.read("out")[: len(want)]
        return assert_within("out", got, want, bound, self._problem.locate)
