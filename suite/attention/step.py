"""Lays a problem out as one engine step, and puts the backend on trial with it."""

import copy
import dataclasses
from functools import cache

import torch
from msgspec import structs

from infercts import AttentionBatch, Planning, Scoring
from infercts.harness.cases.checks import assert_within
from infercts.protocol import Condition
from infercts.results.records import Outcome
from suite.attention.caches import place_caches
from suite.attention.case import LONGEST_VERIFY
from suite.attention.problem import Problem
from suite.batching import (
    assign_pages,
    int32,
    locate_positions,
    padding_rows,
    placing,
    seat_requests,
    share_first_pages,
    starts_of,
)
from suite.drawing import Draws


def check_attention(rig, case, large=False):
    scope = rig.scope("paged_attention")
    case = case.settled(scope)
    rig.require_in_scope(case.outside(scope))
    if case.fp8 and rig.target.fp8 is None:
        rig.skip(Outcome.NOT_APPLICABLE, f"{rig.target.arch} has no fp8")
    problem = cache(lambda: Problem(case, rig.seed + case.seed, rig.target.fp8))

    def attempt(stage):
        step = Step(stage, problem(), rig.backend, rig.target)
        if case.window_before:
            local = step.with_window(case.window_before)
            local.launch(local.plan())
        return stage.run(step.launch, step.check, plan=step.plan, earlier=step.earlier)

    rig.trial(case, attempt, case.conditions, large=large or case.is_large)


class Step:
    def __init__(self, stage, problem, backend, target):
        self._stage, self._problem, self._backend, self._target = stage, problem, backend, target
        case, draws = problem.case, Draws(problem.seed)
        seats = seat_requests(stage, len(case.requests))
        # An idle request may still have a context. The first one here does.
        idle = [(0, int(row == 0)) for row in range(len(seats))]
        real = [(new, case.forgotten + keys) for new, keys in case.requests]
        requests = [idle[row] if n is None else real[n] for row, n in enumerate(seats)]
        new_tokens, lengths = ([request[part] for request in requests] for part in (0, 1))
        self.k_cache, self.v_cache, table = self._fill_caches(draws, seats, requests)

        loose = Condition.PADDING in stage
        longest_query, spare_rows = case.longest_query, padding_rows(stage, draws)
        if loose and case.fills_graph:
            spare_rows = len(seats) * longest_query - sum(new_tokens)
        elif loose and longest_query not in (1, LONGEST_VERIFY):  # the kind of step stays the same
            longest_query += 1

        padding = stage.blank((spare_rows, *problem.q[0].shape[1:]), problem.dtype)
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
            sinks=None if problem.sinks is None else stage.input("sinks", problem.sinks),
            k_descale=self._scalar("k_descale", problem.k_descale),
            v_descale=self._scalar("v_descale", problem.v_descale),
        )
        # The same requests in reverse, with nothing cached.
        self.earlier = {
            "query_start_loc": starts_of(new_tokens[::-1]),
            "seq_lens": int32(new_tokens[::-1]),
            "block_table": table.flip(0),
        }

    def _scalar(self, name, value):
        return None if value is None else self._stage.input(name, value[None])[0]

    def _fill_caches(self, draws, seats, requests):
        """Only keys that some query sees are written. All else is blank."""
        stage, problem, case = self._stage, self._problem, self._problem.case
        spans = [
            range(max(0, keys - new - (case.window or keys) + 1), keys) if new else range(0)
            for new, keys in requests
        ]
        table, pages = assign_pages(stage, draws, spans, case.page_size)
        share_first_pages(table, seats, case.shared_prefix // case.page_size)
        pools = []
        for stored, size in zip((problem.k, problem.v), case.sizes, strict=True):
            pool = stage.blank((pages, case.page_size, case.heads[1], size), problem.cache_dtype)
            for row, seat, span in zip(table, seats, spans, strict=True):
                if span:
                    rows = stored[seat][span.start - case.forgotten :].view(torch.uint8)
                    pool.view(torch.uint8)[locate_positions(row, span, case.page_size)] = rows
            pools.append(pool)
        pack = getattr(self._backend, "pack_kv_cache", None)
        k_cache, v_cache, first_page = place_caches(stage, case, *pools, pack)
        return k_cache, v_cache, table + first_page

    def with_window(self, window):
        """Another layer of the same step."""
        layer = copy.copy(self)
        layer.scoring = dataclasses.replace(
            self.scoring, window=window, scale=2 * self.scoring.scale
        )
        return layer

    def plan(self):
        if not hasattr(self._backend, "plan_attention"):
            return None
        case, target = self._problem.case, self._target
        target = structs.replace(target, compute_units=case.units or target.compute_units)
        planning = Planning(target, self._stage.workspace(), case.splits)
        arguments = self.q, self.k_cache, self.v_cache, self.batch, self.scoring, planning
        return self._backend.plan_attention(*arguments)

    def launch(self, plan):
        arguments = self.q, self.k_cache, self.v_cache, self.out, self.batch, self.scoring, plan
        self._backend.paged_attention(*arguments)

    def check(self, _):
        """Rows past the last request are unspecified."""
        want, bound = self._problem.answer
        got = self._stage.read("out")[: len(want)]
        return assert_within("out", got, want, bound, self._problem.locate)
