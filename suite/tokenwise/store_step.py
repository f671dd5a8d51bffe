"""Lays a store out: each token's slot, and the pool that it is written to."""

import math
from dataclasses import replace

import torch

from infercts.protocol import Condition
from infercts.protocol.latent import PACKINGS
from reference.stores import entries
from suite.common.paging import pool_layout
from suite.tokenwise.checks import assert_one_of, judge_packed_store, judge_store, stored
from suite.tokenwise.step import TokenStep

_LEAST_POOL = 16  # keeps a page stride below 2^31, where a kernel's 32-bit product can wrap
_OLD_BYTE = 0x3C  # finite in every type. Zeros would hide a stray store of zeros.
_HEADS_FIRST = (2, 1, 3)


class StoreStep(TokenStep):
    def lay_out_rows(self):
        sources = super().lay_out_rows()
        if not (self.case.dropped and Condition.PADDING in self.stage):
            return sources
        counts = 1 + (torch.arange(len(sources)) % 5 == 0)  # before every fifth row
        sources = sources.repeat_interleave(counts)
        sources[(counts.cumsum(0) - counts)[counts > 1]] = self.case.distinct
        return sources

    def padding_of(self, name, rows):
        """Not NaN, which would not show in a poisoned cache."""
        return rows.new_full((1, *rows.shape[1:]), 3.0)

    def _assign_slots(self):
        """The last page has the largest offset, so it is always used. Slot 0 sometimes is."""
        case, size, token = self.case, self.case.page_size, torch.arange(self.case.tokens)
        start = self.draws.python.randrange(size)
        used = math.ceil((start + len(token)) / size)
        self.pages = max(used + 3, _LEAST_POOL)
        if case.prefill:
            page, entry = (start + token) // size, (start + token) % size
        else:
            used = max(1, min(self.pages - 2, len(token)))
            page, entry = token % used, (token // used + start * (token % used - 1)) % size
        order = torch.arange(self.pages - used, self.pages)
        if Condition.SHUFFLED_PAGES in self.stage:
            ends = torch.tensor([self.pages - 1, 0][: self.draws.python.choice([1, 2])])
            order = torch.cat([ends, 1 + self.draws.permutation(self.pages - 2)])
        self.slots = order[page] * size + entry

    def blank_cache(self, entry, dtype):
        shape = self.pages, self.case.page_size, *entry
        cache = self.stage.blank(shape, dtype)
        if Condition.POISON not in self.stage:
            cache.view(torch.uint8).fill_(_OLD_BYTE)
        return cache

    def layout(self, name, page, **gaps):
        far = self.reaches_far(name)
        return pool_layout(self.stage, page, far, self.case.first_page, padded=True, **gaps)

    def place_tensors(self):
        fp8 = self.case.fp8 and f"float8_{self.context.target.fp8}"
        self._assign_slots()
        first_page = self.place_caches(getattr(torch, fp8 or self.case.dtype))
        is_real = self.sources < self.case.distinct
        slot_mapping = -1 - (~is_real).cumsum(0) // 3  # not only -1 is padding
        slot_mapping[is_real] = self.slots + first_page * self.case.page_size
        self.place("slot_mapping", slot_mapping)
        super().place_tensors()
        is_padded = Condition.PADDING in self.stage  # engines capture on padding alone
        others = torch.full_like(slot_mapping, -1) if is_padded else slot_mapping.flip(0)
        self.other_contents = {"slot_mapping": others}

    def descale(self, name):
        return float(self.problem.constants[name]) if self.case.fp8 else None


class LatentStep(StoreStep):
    def place_caches(self, dtype):
        if packing := PACKINGS.get(self.case.format):
            self.before = self.blank_cache([packing.key_bytes], torch.uint8)
            layout = self.layout("cache", self.before[0], dense_rows=True)
        else:
            self.before = self.blank_cache([self.case.width], dtype)
            layout = self.layout("cache", self.before[0])
            if Condition.STRIDED_CACHE in self.stage:
                layout = self.stage.odd_form(layout, self.before)
        self.tensors["cache"] = self.stage.place("cache", self.before, layout, writable=True)
        return layout.first_row

    def check(self, _):
        given = "cache", self.stage.read("cache"), self.before, self.slots, self.problem.rows["x"]
        if self.case.format == "plain":
            judge_store(*given, self.descale("descale"))
        else:
            judge_packed_store(*given, self.case.format)


class KvStep(StoreStep):
    def _packed(self, k, v):
        """In the backend's own layout, if it has one."""
        if not hasattr(self.context.backend, "pack_kv_cache"):
            return k, v
        on_device = (x.to(self.stage.device) for x in (k, v))
        return tuple(x.cpu() for x in self.context.backend.pack_kv_cache(*on_device))

    def place_caches(self, dtype):
        stage, case = self.stage, self.case
        self.before = [self.blank_cache([case.heads, size], dtype) for size in case.sizes]
        k, v = self._packed(*self.before)
        layout = self.layout("k_cache", min(k[0], v[0], key=torch.numel))
        is_packed, is_strided = k is not self.before[0], Condition.STRIDED_CACHE in stage
        if is_strided and (is_packed or case.pool == "interleaved"):  # a page of K, then one of V
            return self._place_together(k, v, replace(layout, dense_rows=True), flat=True)
        if is_strided and case.pool == "fused":  # each key, then its value
            layout = stage.odd_form(replace(layout, order=_HEADS_FIRST), k)
            return self._place_together(k, v, layout, flat=False)
        layouts = [layout, layout]
        if is_strided:  # no stride in common
            far = self.reaches_far("v_cache") and not case.first_page
            other = replace(layout, order=_HEADS_FIRST, gap_scale=2, far=far)
            layouts = [stage.odd_form(layout, k), stage.odd_form(other, v)]
        for name, cache, own in zip(("k_cache", "v_cache"), (k, v), layouts, strict=True):
            self.tensors[name] = stage.place(name, cache, own, writable=True)
        self._read = lambda: (stage.read("k_cache"), stage.read("v_cache"))
        return layout.first_row

    def _place_together(self, k, v, layout, flat):
        parts = [x.flatten(1) if flat else x for x in (k, v)]
        joined = torch.cat([x.view(torch.uint8) for x in parts], -1).view(k.dtype)

        def halves(whole):
            found = whole.split([x.shape[-1] for x in parts], -1)
            return [half.view(-1, *x.shape[1:]) for half, x in zip(found, (k, v), strict=True)]

        stage = self.stage  # a function that held the step would keep its gigabytes alive
        whole = stage.place("kv_cache", joined, layout, writable=True)
        self.tensors["k_cache"], self.tensors["v_cache"] = halves(whole)
        self._read = lambda: halves(stage.read("kv_cache"))
        return layout.first_row

    def check(self, _):
        choices = []
        for name, before in zip("kv", self.before, strict=True):
            rows = entries(self.problem.rows[name], before.dtype, self.descale(f"{name}_descale"))
            choices.append([stored(before, self.slots, x) for x in rows])
        count = max(map(len, choices))
        packed = [self._packed(*(x[min(n, len(x) - 1)] for x in choices)) for n in range(count)]
        for n, (name, got) in enumerate(zip(("k_cache", "v_cache"), self._read(), strict=True)):
            assert_one_of(name, got, [pair[n] for pair in packed])
