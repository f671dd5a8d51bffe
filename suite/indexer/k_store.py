"""Lays the fused K store out as one engine step."""

import torch

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition
from suite.common.batching import (
    padding_rows,
    request_ids,
)
from suite.common.drawing import Draws
from suite.common.paging import assign_pages, locate_positions
from suite.indexer.checks import assert_bytes, assert_codes
from suite.indexer.pool import Pool, layout_of, pack_pages, unwritten_entries


class StoreStep(Step):
    def __init__(self, stage, keys, context):
        self._stage, self._keys, self._backend, case = stage, keys, context.backend, keys.case
        draws, entries = Draws(keys.seed + 1), case.block // case.ratio
        self.layout = layout_of(case, context.target)
        ids = request_ids(stage, len(case.requests))
        requests = [(0, 0) if n is None else case.requests[n] for n in ids]
        spans = [range(end - new, end) for new, end in requests]
        table, pages = assign_pages(stage, draws, spans, case.block)
        places = [locate_positions(*pair, case.block) for pair in zip(table, spans, strict=True)]
        page, offset = (torch.cat(parts) for parts in zip(*places, strict=True))
        entry = offset // case.ratio

        owner = torch.tensor([n for n, (new, _) in enumerate(case.requests) for _ in range(new)])
        dropped = torch.isin(owner, torch.tensor(case.dropped)) & (Condition.PADDING in stage)
        stored = ~dropped & ((case.positions + 1) % case.ratio == 0)
        before = unwritten_entries(stage, keys.seed, pages, entries, case)
        after = [x.clone() for x in before]
        leeway = [x.clone() if keys.fp8 else torch.full_like(x, 255) for x in before]
        written = (keys.values, keys.scales, *keys.leeway)
        for whole, rows in zip((*after, *leeway), written, strict=True):
            whole[page[stored], entry[stored]] = rows[stored]
        before, self._want, self._leeway = (
            pack_pages(self._backend, stage.device, *parts, self.layout)
            for parts in (before, after, leeway)
        )
        self._pool = Pool(
            stage,
            [before],
            far=case.far == "output",
            first_page=case.first_page,
            writable=True,
            beside=before[0].numel() // 2,
        )

        idle = torch.arange(padding_rows(stage, draws))
        slots = ((page + self._pool.first_page) * entries + entry).masked_fill(dropped, -1)
        k = torch.cat([keys.x, stage.blank((len(idle), case.head_size), keys.x.dtype)])
        indices = {
            "positions": torch.cat([case.positions, 3 * idle + 1]),  # the padding's are stale
            "slot_mapping": torch.cat([slots, -1 - idle // 2]),
        }
        self._inputs = {name: stage.input(name, values) for name, values in indices.items()}
        self._inputs["k"] = stage.input("k", k, far=case.far == "input")
        self._inputs["cos_sin"] = keys.place_table(stage)
        self._inputs["norm_weight"] = stage.constant("norm_weight", keys.norm)
        self._form = case.form
        if case.is_v32:
            self._form["norm_bias"] = stage.constant("norm_bias", keys.bias)
        all_padding = {"slot_mapping": torch.full((len(k),), -1)}  # as engines capture
        self.other_contents = all_padding if Condition.PADDING in stage else indices

    def launch(self, _):
        given, case = self._inputs, self._keys.case
        self._backend.indexer_k_store(
            given["k"], given["positions"], given["cos_sin"], given["norm_weight"], case.eps,
            self._pool.caches[0], self.layout, given["slot_mapping"], case.ratio, **self._form,
        )  # fmt: skip

    def check(self, _):
        (cache,), stray_bytes = self._pool.read()
        if stray_bytes:
            raise Mismatch(f"{stray_bytes} bytes between the cache's pages were overwritten")
        value_bytes = cache.shape[1] * self._keys.values.shape[1]

        def locate(index):
            return f"page, byte; among the {'values' if index[1] < value_bytes else 'scales'}"

        flat = (pages.flatten(1) for pages in (cache, self._want, self._leeway))
        if self._keys.fp8:
            assert_codes("cache", *flat, self._keys.fp8, locate)
        else:
            assert_bytes("cache", *flat, locate)
