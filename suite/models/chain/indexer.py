"""The links of an indexer with an fp8 cache: its two writers, and its choice."""

import torch

from infercts import IndexerBatch, IndexerQueries, PageLayout, Selection
from infercts.harness.cases.checks import Mismatch, assert_identical, assert_within
from reference import indexer, indexer_fp8
from reference.rounding import FP32_STEP
from reference.selection import misselection
from suite.indexer.case import MODEL_HEADS, USUAL_K
from suite.indexer.checks import STALE, assert_codes
from suite.indexer.pool import pack_pages, usual_layout
from suite.indexer.problem import bound_of, logits_of
from suite.models.chain.tokenwise import rotary_table

OPERATIONS = "indexer_k_store", "indexer_q_quantize", "indexer_layer"
_ROTARY, _EPS, _SCALE_BYTES = 64, 1e-6, 4


class _Cache:
    def __init__(self, chain, part, pages):
        context, size = chain.context("indexer_layer"), part.head_size
        self._chain, self._backend, self.fp8 = chain, context.backend, context.target.fp8
        kind = usual_layout(context, chain.context("indexer_k_store").scope)
        self.layout = PageLayout(kind, part.heads, self.fp8)
        codes = (64 * chain.draws.normal(pages.count, pages.size, size)).clamp(-224, 224)
        scales = indexer_fp8.scale_bytes(torch.full((pages.count, pages.size, 1), 2.0**-6))
        self.old = torch.cat([codes.to(chain.fp8).view(torch.uint8), scales], 2)
        self.value = chain.given("cache", self._packed(self.old), writable=True)
        # A layout only moves bytes, so packing each byte's number shows where it goes.
        numbers = torch.arange(self.old[0].numel()).view(self.old[:1].shape)
        digits = (self._packed((numbers >> n).to(torch.uint8)).long() << n for n in (0, 8, 16))
        self._places = sum(digits).flatten().argsort()

    def _packed(self, entries):
        parts = entries[..., :-_SCALE_BYTES].contiguous(), entries[..., -_SCALE_BYTES:].contiguous()
        return pack_pages(self._backend, self._chain.device, *parts, self.layout)

    def entries(self, cache):
        """[pages, page size, codes and then the scale's bytes]."""
        return cache.flatten(1)[:, self._places].view(self.old.shape)


def _legal_scales(ready, theirs, fp8):
    """Where rounding leaves a writer two scales, the one that it chose."""
    low, high = indexer_fp8.scale_range(ready, fp8)
    return high.where((theirs - high).abs() < (theirs - low).abs(), low)


def choose(chain, part, pages, q, k, weights):
    """int32 [T, k], from q [T, H, D], k [T, D] and the heads' weights [T, H]."""
    cache, table = _Cache(chain, part, pages), rotary_table(chain, _ROTARY)
    fp8, weight_scale = cache.fp8, (part.heads * part.head_size) ** -0.5
    gains = chain.given("gains", chain.draws.uniform(0.5, 1.5, part.head_size).float())
    bias = chain.given("bias", chain.normal(part.head_size).float() / 4)
    turning = {"rotary": part.rotary, "for_fp8": True}

    def judge_keys(k, positions, table, gains, eps, stored, *others):
        norm = {"norm": gains.double(), "bias": others[-1].double(), "eps": eps}
        ready = indexer.prepared(k.double(), table[positions].double(), **norm, **turning)
        got, want = (it.flatten(0, 1) for it in (cache.entries(stored), cache.old.clone()))
        codes, scales = got[pages.newest].split([part.head_size, _SCALE_BYTES], 1)
        legal = _legal_scales(ready, indexer_fp8.scale_values(scales), fp8)
        assert_codes("keys", codes, *indexer_fp8.code_range(ready, legal, fp8), fp8)
        want[pages.newest] = torch.cat([codes, indexer_fp8.scale_bytes(legal)], 1)
        assert_identical("cache", got, want, lambda _: "slot, byte")

    def judge_queries(q, positions, table, weights, _, got):
        ready = indexer.prepared(q.double(), table[positions, None].double(), **turning)
        unscaled = weights.double() * weight_scale
        # The scales went into the weights, so a weight of 0 leaves only the codes to tell by.
        codes = got.values.view(torch.uint8)
        largest = indexer_fp8.decode(codes, fp8).abs().amax(-1, keepdim=True)
        legal = _legal_scales(ready, ready[0].abs().amax(-1, keepdim=True) / largest, fp8)
        assert_codes("values", codes, *indexer_fp8.code_range(ready, legal, fp8), fp8)
        want = unscaled * legal[..., 0]
        return assert_within("weights", got.weights, want, 2 * FP32_STEP * want.abs())

    def judge_choice(queries, stored, _, picked, *__):
        for row, entries in enumerate(pages.of_requests(cache.entries(stored))):
            own = queries.values.view(torch.uint8)[[row]], None, queries.weights[[row]]
            keys = entries.split([part.head_size, _SCALE_BYTES], 1)
            scores, slack = logits_of(own, keys, fp8), 2 * float(bound_of(own, keys, fp8).max())
            tolerance = slack / max(float(scores.abs().max()), torch.finfo(torch.float32).tiny)
            if wrong := misselection(scores, scores.isfinite(), picked[[row]], tolerance):
                raise Mismatch(f"out[{row}]: {wrong[1]}")

    def needs(**uses):
        uses |= {"fp8-cache": True, "other-head-counts": part.heads != MODEL_HEADS}
        shape = {"dtype": None, "head_size": part.head_size, "page_size": pages.size}
        return chain.needs(uses, {"heads": part.heads, "k": part.k}, **shape)

    chain.call(
        *("the indexer's store", "indexer_k_store"),
        needs(**{part.rotary: True, cache.layout.kind: True}),
        *(k, chain.positions, table, gains, _EPS, cache.value, cache.layout, pages.slot_mapping, 1),
        keywords={"rotary": part.rotary, "norm_bias": bias},
        judge=judge_keys,
        known=(bias,),
    )
    queries = IndexerQueries(
        values=chain.rows("queries", part.heads, part.head_size, dtype=chain.fp8),
        scales=None,
        weights=chain.rows("weights", part.heads, dtype=torch.float32),
    )
    chain.call(
        *("the indexer's queries", "indexer_q_quantize", needs(**{part.rotary: True})),
        *(q, chain.positions, table, weights, weight_scale, queries),
        keywords={"rotary": part.rotary},
        judge=judge_queries,
        out=queries,
    )
    stale = torch.full((chain.tokens, part.k), STALE, dtype=torch.int32)
    picked = chain.given("choice", stale, writable=True)
    ends = {"ends": pages.batch.seq_lens, "ratio": 1, "num_decodes": chain.tokens}
    batch, selection = IndexerBatch(**vars(pages.batch), **ends), Selection(part.k)
    chain.call(
        *("the indexer's choice", "indexer_layer"),
        needs(**{cache.layout.kind: True, "any-k": part.k not in USUAL_K}),
        *(queries, cache.value, cache.layout, picked, batch, selection, "dense"),
        planner=("plan_indexer", queries, cache.value, cache.layout, batch, selection),
        judge=judge_choice,
    )
    return picked
