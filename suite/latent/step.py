"""Lays a problem of dense or of sparse attention out as one engine step."""

import torch
from msgspec import structs

from infercts import AttentionBatch, Keys, Planning, Scoring
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from reference.latent import VALUE_SIZE, Answer
from suite.common.batching import int32, padding_rows, request_ids, starts_of
from suite.common.drawing import Draws
from suite.common.paging import assign_pages, locate_positions
from suite.latent.case import LONGEST_VERIFY
from suite.latent.checks import assert_answer

_LEAST_PAGES = 16  # keeps a page stride below 2^31, where a kernel's 32-bit product can wrap


class Call(Step):
    """A subclass gives it q, out, lse and scoring; and cache and batch, or else sources."""

    lse = sources = None

    def __init__(self, stage, case, context):
        self._stage, self._case, self._context = stage, case, context

    def plan(self):
        case, target = self._case, self._context.target
        target = structs.replace(target, compute_units=case.units or target.compute_units)
        planning = Planning(target, self._stage.workspace(), case.splits)
        if self.sources:
            return self._context.hook("plan_sparse", self.q, self.sources, self.scoring, planning)
        arguments = self.q, self.cache, self.batch, self.scoring, planning
        return self._context.hook("plan_latent", *arguments)

    def launch(self, plan):
        backend, results = self._context.backend, (self.out, self.lse)
        if self.sources:
            backend.sparse_attention(self.q, self.sources, *results, self.scoring, plan)
        else:
            backend.latent_attention(self.q, self.cache, *results, self.batch, self.scoring, plan)


class StagedCall(Call):
    def _place_rows(self, problem, q, spare_rows, **scoring):
        """`q` and the results, with padding rows behind; and the layer's constants."""
        stage, case, self._problem = self._stage, self._case, problem
        q = torch.cat([q, stage.blank((spare_rows, *q.shape[1:]), q.dtype)])
        self.q = stage.input("q", q, case.far == "q")
        self.out = stage.output("out", (*q.shape[:2], VALUE_SIZE), q.dtype, case.far == "out")
        if case.lse:
            self.lse = stage.output("lse", q.shape[:2], torch.float32, case.far == "lse")
        self.other_contents, descale = {}, problem.store.descale
        if descale is not None:  # which some kernels take from the host
            self.other_contents["k_descale"] = descale[None]
            descale = stage.constant("k_descale", descale[None])[0]
        sinks = None if problem.sinks is None else stage.constant("sinks", problem.sinks)
        self.scoring = Scoring(problem.scale, sinks=sinks, k_descale=descale, **scoring)

    def _check(self, answer, locate):
        """Padding rows are unspecified."""
        names = ("out", "lse")[: 1 + self._case.lse]
        results = (self._stage.read(name)[: len(answer.out)] for name in names)
        return assert_answer(answer, *results, locate=locate)


class DenseStep(StagedCall):
    def __init__(self, stage, problem, context):
        super().__init__(stage, problem.case, context)
        case, draws = problem.case, Draws(problem.seed)
        ids = request_ids(stage, len(case.requests))
        # An idle request may still have a context. The first one here does.
        requests = [
            (0, int(not row)) if n is None else case.requests[n] for row, n in enumerate(ids)
        ]
        new_tokens, lengths = zip(*requests, strict=True)
        self.cache, table = self._fill_cache(problem, draws, ids, requests)
        scoring = {"window": case.window, "softcap": case.softcap}
        self._place_rows(problem, problem.q, padding_rows(stage, draws), **scoring)

        is_loose, longest = Condition.PADDING in stage, max(new_tokens)
        self.batch = AttentionBatch(
            query_start_loc=stage.input("query_start_loc", starts_of(new_tokens)),
            seq_lens=stage.input("seq_lens", int32(lengths)),
            block_table=stage.input("block_table", table),
            max_query_len=longest + (is_loose and longest not in (1, LONGEST_VERIFY)),
            max_seq_len=table.shape[1] * case.page_size if is_loose else max(lengths),
        )
        # The same requests in reverse, with nothing cached.
        self.other_contents |= {
            "query_start_loc": starts_of(new_tokens[::-1]),
            "seq_lens": int32(new_tokens[::-1]),
            "block_table": table.flip(0),
        }

    def _fill_cache(self, problem, draws, ids, requests):
        """Only keys that some query sees are written."""
        window, size = self._case.window, self._case.page_size
        spans = [
            range(max(0, end - new - (window or end) + 1), end * bool(new)) for new, end in requests
        ]
        table, pages = assign_pages(self._stage, draws, spans, size)
        slots, records = [], []
        for row, request, span in zip(table, ids, spans, strict=True):
            if span:
                page, entry = locate_positions(row, span, size)
                slots.append(page * size + entry)
                records.append(problem.records[request][span.start :])
        contents = torch.cat(slots), torch.cat(records)
        cache, first_page = problem.store.place(self._stage, "cache", pages, size, *contents)
        return cache, table + first_page

    def check(self, _):
        return self._check(self._problem.answer, self._problem.locate)


class SparseStep(StagedCall):
    """An idle row has a query and no keys, so its result is 0. A padding row has neither."""

    def __init__(self, stage, problem, context):
        super().__init__(stage, problem.case, context)
        case, draws = problem.case, Draws(problem.seed)
        rows = list(range(case.rows))
        if Condition.EMPTY_REQUESTS in stage:
            rows = [-1, *rows[: (case.rows + 1) // 2], -1, *rows[(case.rows + 1) // 2 :]]
        self._rows, spare_rows = torch.tensor(rows), padding_rows(stage, draws)
        self._place_rows(problem, problem.q[self._rows], spare_rows)
        is_real = torch.tensor([row >= 0 for row in rows] + [False] * spare_rows)
        turns = problem.turns[rows + [0] * spare_rows]
        self.sources = [
            self._place_source(draws, number, turns, is_real) for number in range(len(case.sources))
        ]

    def _place_source(self, draws, number, turns, is_real):
        stage, problem, prefix = self._stage, self._problem, "second " * number
        (lengths, _, size), records = self._case.sources[number], problem.records[number]
        lists, lengths = problem.lists[number][turns], int32(lengths)[turns] * is_real
        pages = max(_LEAST_PAGES, 2 * len(records) // size)
        homes = self._homes(
            draws, len(records), pages * size, lists[lengths.argmax()], lengths.max()
        )
        cache, first_page = problem.store.place(
            stage, f"{prefix}cache", pages, size, homes, records
        )
        slots = torch.where(lists < 0, -1, homes[lists] + first_page * size).int()
        if self._case.beyond == "negative":
            slots[~is_real] = -1
        # Another step: the rows in reverse, each with fewer keys.
        self.other_contents[f"{prefix}slots"] = slots.flip(0)
        self.other_contents[f"{prefix}lengths"] = lengths.flip(0) // 3
        placed = stage.input(f"{prefix}slots", slots), stage.input(f"{prefix}lengths", lengths)
        return Keys(cache, self._case.format, *placed)

    def _homes(self, draws, count, slots, listed, length):
        """Each key's slot. They rise, as a request's do in its pages, unless the order is any.

        Kernels read the first or the last slot in place of nothing, and take slot 0 for nothing.
        So one of the two is blank, and the other holds a visible key.
        """
        if Condition.SHUFFLED_PAGES not in self._stage:
            return torch.arange(slots - count, slots)
        homes = 1 + draws.permutation(slots - 2)[:count]
        if self._case.order != "any":
            homes = homes.sort().values
        if len(visible := listed[:length][listed[:length] >= 0]):
            if draws.python.random() < 0.5:
                homes[visible.min()] = 0
            else:
                homes[visible.max()] = slots - 1
        return homes

    def check(self, _):
        answer = Answer(*(part[self._rows] for part in self._problem.answer))
        for part, value in zip(answer, (0, 0, -torch.inf, 0), strict=True):
            part[self._rows < 0] = value

        def locate(row):
            return (
                "an idle row" if self._rows[row] < 0 else self._problem.locate(int(self._rows[row]))
            )

        return self._check(answer, locate)
