"""The links that store a token's keys in a paged cache, and attend to that cache."""

import torch

from infercts import AttentionBatch, Keys, Scoring
from infercts.harness.cases.checks import assert_within
from infercts.protocol.latent import PACKINGS, VALUE_SIZE
from reference import latent, latent_cache, stores
from reference.attention import attention
from suite.attention.problem import allowances
from suite.common.batching import int32
from suite.common.drawing import inside
from suite.latent.checks import assert_answer
from suite.models.chain.values import Derived
from suite.tokenwise.checks import assert_one_of, judge_packed_store, judge_store, stored

_PAGE_SIZES = (64, 128, 256, 32, 16)
_DESCALES = 2.0**-4, 2.0**-5  # powers of two, which leave a store no choice of codes
_TABLE_TOKENS = 128  # engines round a block table up to this


class Pages:
    """Each request's pages, in a size that all of the operations take."""

    def __init__(self, chain, *operations, ratio=1):
        sizes = _PAGE_SIZES
        for operation in operations:
            sizes = inside(sizes, chain.context(operation).scope.page_sizes)
        asked = chain.model.indexer if "indexer_layer" in operations else None
        self.size = max(((asked or chain.model).page_size or sizes[0] * ratio) // ratio, 1)
        self.lengths = [length // ratio for length in chain.lengths]
        counts = [-(-length // self.size) for length in self.lengths]
        self.count = sum(counts) + 1  # page 0 is nobody's
        covered = -(-max(*self.lengths, 1) // _TABLE_TOKENS) * _TABLE_TOKENS
        table = torch.zeros(chain.tokens, -(-covered // self.size), dtype=torch.int32)
        shuffled = 1 + chain.draws.permutation(self.count - 1)
        for row, own in zip(table, shuffled.split(counts), strict=True):
            row[: len(own)] = own
        # [requests, positions]
        self.slots = (table.long()[..., None] * self.size + torch.arange(self.size)).flatten(1)
        self.newest = self.slots[torch.arange(chain.tokens), torch.tensor(self.lengths) - 1]
        self.slot_mapping = chain.given("slot_mapping", self.newest)
        lengths = int32(self.lengths)
        self.batch = AttentionBatch(
            query_start_loc=chain.given("query_start_loc", int32(range(chain.tokens + 1))),
            seq_lens=chain.given("seq_lens", lengths, captured=lengths.clamp(max=1)),
            block_table=chain.given("block_table", table),
            max_query_len=1,
            max_seq_len=max(self.lengths),
        )

    def of_requests(self, entries):
        """From [pages, page size, ...], each request's entries in order."""
        flat = entries.flatten(0, 1)
        return [flat[row[:length]] for row, length in zip(self.slots, self.lengths, strict=True)]


def _old_entries(chain, pages, descale, *entry):
    entries = chain.draws.normal(pages.count, pages.size, *entry)
    return (entries / descale).to(chain.fp8) if descale else entries.to(chain.dtype)


def _sinks(chain, part, heads):
    return chain.given("sinks", (3 + chain.normal(heads)).float()) if part.sinks else None


def _double(x):
    return None if x is None else x.double()


def paged_attention(chain, part, q, k, v):
    pages, context = Pages(chain, "kv_store", "paged_attention"), chain.context("paged_attention")
    (heads, kv_heads), sizes, is_fp8 = part.heads, part.head_size, chain.model.fp8_cache
    descales = _DESCALES if is_fp8 else (None, None)
    old = [_old_entries(chain, pages, d, kv_heads, n) for d, n in zip(descales, sizes, strict=True)]

    def packed(*caches):
        if not hasattr(context.backend, "pack_kv_cache"):
            return caches
        return [
            x.cpu() for x in context.hook("pack_kv_cache", *(x.to(chain.device) for x in caches))
        ]

    def written(*rows):
        """The caches with each choice of codes, which differ only in the sign of a zero."""
        choices = [
            [stored(cache, pages.newest, own) for own in stores.entries(x, cache.dtype, descale)]
            for cache, x, descale in zip(old, rows, descales, strict=True)
        ]
        return list(zip(*choices, strict=True))

    def judge_stored(_k, _v, k_cache, v_cache, *others):
        choices = zip(*(packed(*pair) for pair in others[-1]), strict=True)
        for name, got, own in zip(("k_cache", "v_cache"), (k_cache, v_cache), choices, strict=True):
            assert_one_of(name, got, own)

    def judge(q, _k, _v, got, _batch, scoring, choices):
        exact = (x.double() * (d or 1) for x, d in zip(choices[0], descales, strict=True))
        settings = chain.dtype, scoring.scale, part.window, part.softcap, _double(scoring.sinks)
        allowed = allowances(context.scope, descales[1]) | {"chunk": part.chunk}
        answers = [
            attention(row[None].double(), keys, values, *settings, **allowed)
            for row, keys, values in zip(q, *map(pages.of_requests, exact), strict=True)
        ]
        return assert_within("out", got, *map(torch.cat, zip(*answers, strict=True)))

    caches = [chain.given("cache", x, writable=True) for x in packed(*old)]
    k_descale, v_descale = (d and chain.scalar("descale", d) for d in descales)
    uses, known = {"fp8-cache": is_fp8, "diffkv": len({*sizes}) > 1}, (Derived(written, (k, v)),)
    shape = {"head_size": sizes if uses["diffkv"] else sizes[0], "page_size": pages.size}
    chain.call(
        *("the store", "kv_store", chain.needs(uses, {"heads": kv_heads}, **shape)),
        *(k, v, *caches, pages.slot_mapping, k_descale, v_descale),
        judge=judge_stored,
        known=known,
    )
    mask = {"window": part.window, "softcap": part.softcap, "chunk": part.chunk}
    scoring = Scoring(
        scale=part.scale or sizes[0] ** -0.5,
        sinks=_sinks(chain, part, heads),
        k_descale=k_descale,
        v_descale=v_descale,
        **mask,
    )
    counts = {"heads": heads, "kv_heads": kv_heads, "group": heads // kv_heads, "k_size": sizes[0]}
    counts |= {"query_len": 1, "seq_len": max(chain.lengths)}
    out = chain.rows(part.name, heads * sizes[1])
    chain.call(
        *("attention", "paged_attention"),
        chain.needs(uses | mask | {"sinks": part.sinks}, counts, **shape),
        *(q, *caches, out.heads(heads), pages.batch, scoring),
        planner=("plan_attention", q, *caches, pages.batch, scoring),
        judge=judge,
        known=known,
    )
    return out


class LatentCache:
    """In the last of the layer's formats that the backend takes, which is a packed one if any."""

    def __init__(self, chain, part, pages):
        self._chain, self._size, self.pages = chain, part.key_size, pages
        formats = part.formats[::-1]
        taken = [chain.context(name).scope.formats for name in ("latent_store", "sparse_attention")]
        fitting = (it for it in formats if all(it in (own or formats) for own in taken))
        self.format = next(fitting, formats[0])
        self.is_fp8 = self.format == "plain" and chain.model.fp8_cache
        self._descale = _DESCALES[0] if self.is_fp8 else None
        self.descale = self._descale and chain.scalar("descale", self._descale)
        old = _old_entries(chain, pages, self._descale, part.key_size)
        self.value = chain.given("cache", self._packed(old), writable=True)

    def _packed(self, keys):
        if not (packing := PACKINGS.get(self.format)):
            return keys
        cache = torch.zeros(*keys.shape[:2], packing.key_bytes, dtype=torch.uint8)
        codes, scales, rotary, _ = latent_cache.fields(cache, self.format)
        groups = torch.full((*keys.shape[:2], packing.quantized // packing.group), _DESCALES[0])
        quotients = keys[..., : packing.quantized] / _DESCALES[0]
        codes[:] = quotients.to(torch.float8_e4m3fn).view(torch.uint8)
        scales[:] = latent_cache.scale_bytes(groups, self.format)
        rotary[:] = keys[..., packing.quantized :].contiguous().view(torch.uint8)
        return cache

    def store(self, key):
        def judge(x, got, *_):
            common = "cache", got, self.value.before, self.pages.newest, x
            if self.format == "plain":
                return judge_store(*common, self._descale)
            return judge_packed_store(*common, self.format)

        shape = {"page_size": self.pages.size, "formats": [self.format]}
        needs = self._chain.needs({"fp8-cache": self.is_fp8}, {"width": self._size}, **shape)
        arguments = key, self.value, self.format, self.pages.slot_mapping, self.descale
        self._chain.call("the store", "latent_store", needs, *arguments, judge=judge)

    def exact(self, cache):
        if self.format == "plain":
            return cache.double() * (self._descale or 1)
        return latent_cache.decode(cache, self.format)

    def allowed(self, operation, *caches):
        spread = 1.0
        if self.format != "plain":
            stored_scales = (latent_cache.fields(it, self.format).scales for it in caches)
            scales = [latent_cache.scale_values(it, self.format).flatten() for it in stored_scales]
            spread = float(torch.cat(scales).max() / torch.cat(scales).min())
        return latent.Allowed(self._chain.roundings(operation), self._descale, spread)


def _latent_needs(chain, part, cache, uses, sizes, **others):
    uses = uses | {"fp8-cache": cache.is_fp8, "sinks": part.sinks}
    shape = {"head_size": part.key_size, "page_size": cache.pages.size}
    sizes = sizes | {"heads": part.heads, "key_size": part.key_size}
    return chain.needs(uses, sizes, **shape, **others)


def latent_attention(chain, part, q, cache):
    out, batch = chain.rows(part.name, part.heads, VALUE_SIZE), cache.pages.batch
    scoring = Scoring(part.scale, k_descale=cache.descale)

    def judge(q, stored_keys, got, *_):
        allowed, keys = cache.allowed("latent_attention"), cache.exact(stored_keys)
        pairs = zip(q.double(), cache.pages.of_requests(keys), strict=True)
        answers = [latent.dense(row[None], own, part.scale, allowed=allowed) for row, own in pairs]
        return assert_answer(latent.joined(answers), got)

    needs = _latent_needs(chain, part, cache, {}, {"query_len": 1, "seq_len": max(chain.lengths)})
    chain.call(
        *("attention", "latent_attention", needs, q, cache.value, out, None, batch, scoring),
        planner=("plan_latent", q, cache.value, batch, scoring),
        judge=judge,
    )
    return out


def listed_keys(chain, cache, positions):
    """`positions` is int32 [T, k]: of each request's entries, and then -1."""
    homes = chain.given("slots of the entries", cache.pages.slots.int())
    slots = chain.rows("slots", positions.width, dtype=torch.int32)
    lengths = chain.rows("lengths", dtype=torch.int32)

    def look_up(homes, positions, slots, lengths):
        # A wrong choice is the indexer's failure, and must not fault here.
        is_real = (positions >= 0) & (positions < homes.shape[1])
        slots.copy_(homes.gather(1, (positions * is_real).long()).masked_fill(~is_real, -1))
        lengths.copy_(is_real.sum(1))

    chain.glue(look_up, homes, positions, slots, lengths)
    return Keys(cache.value, cache.format, slots, lengths)


def sparse_attention(chain, part, q, caches, sources):
    out, cache = chain.rows(part.name, part.heads, VALUE_SIZE), caches[0]
    scoring = Scoring(part.scale, sinks=_sinks(chain, part, part.heads), k_descale=cache.descale)

    def judge(q, sources, got, _, scoring):
        seen = [
            [keys[row[row >= 0].long()] for row in it.slots]
            for it in sources
            for keys in [cache.exact(it.cache).flatten(0, 1)]
        ]
        keys = [torch.cat(parts) for parts in zip(*seen, strict=True)]
        allowed = cache.allowed("sparse_attention", *(it.cache for it in sources))
        answer = latent.sparse(q.double(), keys, part.scale, _double(scoring.sinks), allowed)
        return assert_answer(answer, got)

    is_two = len(sources) > 1
    sizes = {"k": sources[0].slots.width, "second_k": is_two * sources[-1].slots.width}
    sizes["second_page_size"] = is_two * caches[-1].pages.size
    needs = _latent_needs(
        chain, part, cache, {"two-sources": is_two}, sizes, formats=[cache.format]
    )
    chain.call(
        *("attention", "sparse_attention", needs, q, sources, out, None, scoring),
        planner=("plan_sparse", q, sources, scoring),
        judge=judge,
    )
    return out
