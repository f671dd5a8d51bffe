"""Lays a problem of logits or of layers out as one engine step."""

import torch
from msgspec import structs

from infercts import (
    IndexerBatch,
    IndexerQueries,
    Planning,
    Selection,
)
from infercts.harness.cases.checks import Mismatch, assert_within
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from reference import indexer
from reference.selection import LAYER_TOLERANCE
from suite.common.batching import (
    int32,
    padding_rows,
    request_ids,
    starts_of,
)
from suite.common.drawing import Draws
from suite.common.paging import assign_pages, share_first_pages
from suite.indexer.checks import (
    STALE,
    assert_like,
    assert_selection,
    own_logits,
    stale_indices,
)
from suite.indexer.pool import Pool, as_values, layout_of, pack_pages, unwritten_entries

_ROWS_PAST_THE_STEP = 2


class Batches:
    """The step's requests as an engine orders them, and the batch of each ratio."""

    def __init__(self, stage, case, draws):
        self._stage, self._case = stage, case
        self.ids = request_ids(stage, len(case.requests))
        self._requests = [(0, 0) if n is None else case.requests[n] for n in self.ids]
        new_tokens = [new for new, _ in self._requests]
        self._longest, self.real_rows = max(new_tokens), sum(new_tokens)
        self._decodes = [*self.ids, len(case.requests)].index(case.decodes)
        self.rows = self.real_rows + padding_rows(stage, draws)
        # A graph for uniform decodes keeps the rows of the requests that pad it.
        is_uniform = (
            set(new_tokens) <= {0, self._longest} and new_tokens == sorted(new_tokens)[::-1]
        )
        self._captured = [(new, new) for new in new_tokens[::-1]]
        if is_uniform and self._decodes == len(self.ids):
            self.rows = self._longest * len(self.ids)
            self._captured = [(self._longest, self._longest)] * len(self.ids)
        elif self._decodes < len(self.ids):
            self._captured = [(new, new) for new in new_tokens]
        spans = [range(end) for _, end in self._requests]
        self.table, self.pages = assign_pages(stage, draws, spans, case.block)
        share_first_pages(self.table, self.ids, case.shared_prefix // case.block)

    def _lengths(self, requests, ratios):
        contents = {
            "query_start_loc": starts_of([new for new, _ in requests]),
            "seq_lens": int32([end for _, end in requests]),
        }
        seen = [position + 1 for new, end in requests for position in range(end - new, end)]
        padded = int32(seen + [0] * (self.rows - len(seen)))
        return contents | {f"ends at ratio {ratio}": padded // ratio for ratio in ratios}

    def place(self, ratios, first_page):
        """Each ratio's batch; and another step's contents, with nothing cached."""
        stage, loose = self._stage, Condition.PADDING in self._stage
        contents = self._lengths(self._requests, ratios) | {"block_table": self.table + first_page}
        placed = {name: stage.input(name, values) for name, values in contents.items()}
        longest = max(end for _, end in self._requests)
        batches = {
            ratio: IndexerBatch(
                query_start_loc=placed["query_start_loc"],
                seq_lens=placed["seq_lens"],
                block_table=placed["block_table"],
                ends=placed[f"ends at ratio {ratio}"],
                ratio=ratio,
                num_decodes=self._decodes,
                max_query_len=self._longest,
                max_seq_len=self.table.shape[1] * self._case.block if loose else longest,
            )
            for ratio in ratios
        }
        return batches, self._lengths(self._captured, ratios)

    def fill(self, whole, per_request, entries):
        """Puts each request's entries into whole [pages, entries, ...]."""
        for pages, request in zip(self.table.long(), self.ids, strict=True):
            if request is not None:
                entry = torch.arange(len(per_request[request]))
                whole[pages[entry // entries], entry % entries] = per_request[request]


class IndexerStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._problem, self._context = stage, problem, context
        self._backend = context.backend
        case = self._case = problem.case
        self._layout = layout_of(case, context.target)
        batching = self._batching = Batches(stage, case, Draws(problem.seed + case.seed))
        caches = [self._pages(*contents) for contents in problem.caches]
        pool = Pool(stage, caches, far=case.far == "cache", first_page=case.first_page)
        self._caches = pool.caches
        ratios = sorted({ratio for _, ratio in case.layers})
        self._batches, self.other_contents = batching.place(ratios, pool.first_page)
        self._queries = [self._place_queries(n, x) for n, x in enumerate(problem.layers)]
        self._outs = [self._place_out(n, layer) for n, layer in enumerate(problem.layers)]
        self._selections, self._copies = dict.fromkeys(ratios, Selection(case.k)), {}
        if case.has_candidates:
            self._place_candidates()
        self.outcome, self._tied_pools = [], torch.zeros(batching.rows, dtype=torch.bool)

    def _pages(self, ratio, keys):
        stage, case, batching = self._stage, self._case, self._batching
        entries = case.block // ratio
        parts = unwritten_entries(stage, self._problem.seed, batching.pages, entries, case)
        for whole, per_request in zip(parts, zip(*keys, strict=True), strict=True):
            batching.fill(whole, per_request, entries)
        return pack_pages(self._backend, stage.device, *parts, self._layout)

    def _padded(self, rows):
        padding = self._batching.rows - len(rows), *rows.shape[1:]
        return torch.cat([rows, self._stage.blank(padding, rows.dtype)])

    def _place_queries(self, number, layer):
        def place(name, parts, fp8=None, far=False):
            rows = self._padded(as_values(torch.cat(parts), fp8))
            return self._stage.input(f"{name} {number}", rows, far)

        values, scales, weights = zip(*layer.queries, strict=True)
        return IndexerQueries(
            values=place("values", values, layer.fp8, self._case.far == "queries" and number == 0),
            scales=None if layer.fp8 else place("scales", scales),
            weights=place("weights", weights),
        )

    def _place_out(self, number, layer):
        name, rows = f"{layer.role} {number}", self._batching.rows
        far = self._case.far == "out" and number == 0
        if layer.role == "logits":
            width = self._batches[layer.ratio].max_seq_len // layer.ratio
            return self._stage.output(name, (rows, width), torch.float32, far)
        spare = _ROWS_PAST_THE_STEP * (Condition.PADDING in self._stage or not far)
        return stale_indices(self._stage, name, rows + spare, self._case.k, far)

    def _place_candidates(self):
        stage, case, rows = self._stage, self._case, self._batching.rows
        first = next(layer for layer in self._problem.layers if layer.role != "dense")
        if first.role == "source":
            candidates = stale_indices(stage, "candidates", rows, case.pool)
        else:
            idle = torch.full((rows - self._batching.real_rows, case.pool), -1, dtype=torch.int32)
            candidates = stage.input(
                "candidates", torch.cat([self._problem.candidates(first), idle])
            )
            self.other_contents["candidates"] = torch.arange(case.pool).int().expand(rows, -1)
        self._selections[first.ratio] = Selection(case.k, candidates, case.candidate_block)
        sources = [n for n, (role, _) in enumerate(case.layers) if role == "source"]
        for n in sources[1:]:  # a later source overwrites them, so they are copied before it runs
            self._copies[n] = stale_indices(stage, f"candidates before layer {n}", rows, case.pool)

    def _candidates_of(self, number):
        """As they were just after that layer."""
        later = [n for n in self._copies if n > number]
        return self._stage.read(f"candidates before layer {later[0]}" if later else "candidates")

    def plan(self):
        """A plan for each ratio, which its layers share."""
        case, target, plans = self._case, self._context.target, {}
        planning = Planning(
            structs.replace(target, fp4_dot=case.fp4_dot or target.fp4_dot),
            self._stage.workspace(),
            splits=case.splits,
            logits_budget=case.logits_budget,
            chunk_starts=case.chunk_starts,
            gather=case.gather,
            gather_rows=case.gather_rows,
        )
        for ratio, batch in self._batches.items():
            n, layer = next(x for x in enumerate(self._problem.layers) if x[1].ratio == ratio)
            selection = None if layer.role == "logits" else self._selections[ratio]
            arguments = self._queries[n], self._caches[layer.cache], self._layout, batch
            plans[ratio] = self._context.hook("plan_indexer", *arguments, selection, planning)
        return plans

    def launch(self, plans):
        returned = [None] * len(self._outs)
        for number, layer in enumerate(self._problem.layers):
            ratio, queries, out = layer.ratio, self._queries[number], self._outs[number]
            common = queries, self._caches[layer.cache], self._layout, out, self._batches[ratio]
            if layer.role == "logits":
                logits = self._backend.indexer_logits(*common, plans[ratio])
                returned[number] = own_logits(logits, self._layout)
            else:
                selection = self._selections[ratio]
                if number in self._copies:
                    self._copies[number].copy_(selection.candidates)
                self._backend.indexer_layer(*common, selection, layer.role, plans[ratio])
        return returned if any(own is not None for own in returned) else None

    def check(self, returned):
        self.outcome, bounds_used = [], []
        for number, layer in enumerate(self._problem.layers):
            name = f"{layer.role} {number}"
            if layer.role == "logits":
                own = returned and returned[number]
                out = self._stage.read(name) if own is None else own.cpu()
                bounds_used.append(self._check_logits(out, number))
            else:
                bounds_used.append(self._check_layer(name, number))
        return bounds_used[0]

    def _check_logits(self, out, number):
        """Columns past a row's end are unspecified."""
        layer = self._problem.layers[number]
        want, ends = layer.logits, torch.cat(layer.ends)
        unseen = torch.arange(want.shape[1]) >= ends[:, None]
        assert_like("the logits", out, self._outs[number])
        out = torch.nn.functional.pad(out, (0, 1))
        got, want = (x[: len(want), : want.shape[1]].masked_fill(unseen, 0) for x in (out, want))
        bound = torch.zeros_like(want) if self._problem.is_exact else layer.bound
        self.outcome.append(got)

        def locate(index):
            return f"{self._problem.locate(index[0])}, entry {index[1]}"

        return assert_within("logits", got, want, bound, locate)

    def _check_layer(self, name, number):
        layer = self._problem.layers[number]
        case, rows, out = self._case, self._batching.rows, self._stage.read(name)
        if (out[rows:] != STALE).any():
            raise Mismatch(f"{name}: rows past the step's {rows} were overwritten")
        padding = 0, rows - self._batching.real_rows
        ends = torch.nn.functional.pad(torch.cat(layer.ends), padding)
        scores = indexer.visible(torch.nn.functional.pad(layer.logits, (0, 0, *padding)), ends)
        tolerance, locate = 0.0 if self._problem.is_exact else LAYER_TOLERANCE, self._problem.locate
        if layer.role == "source":
            best = indexer.block_scores(scores, ends, case.candidate_block)
            real = slice(self._batching.real_rows)  # a padding row has no use for candidates
            pool, seen = self._candidates_of(number)[real], best[real]
            assert_selection("candidates", pool, seen, seen > -torch.inf, locate, tolerance)
            last = best.topk(min(case.pool, best.shape[1])).values[:, -1:]
            self._tied_pools = ((best >= last) & (best > -torch.inf)).sum(1) > case.pool
        elif layer.role == "consumer":
            pool = self._candidates_of(number)
            scores = indexer.among_candidates(scores, pool, case.candidate_block)
        assert_selection(name, out[:rows], scores, scores > -torch.inf, locate, tolerance)
        picked = out[: self._batching.real_rows].long()
        selected = scores.gather(1, picked.clamp(min=0)).masked_fill(picked < 0, -torch.inf)
        if layer.role == "consumer":
            selected[self._tied_pools[: len(picked)]] = torch.nan
        self.outcome.append(selected.sort(1).values)
