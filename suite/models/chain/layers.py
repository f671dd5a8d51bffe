"""How the parts of each kind of layer feed one another."""

import torch
from msgspec.structs import replace

from infercts.models import shapes
from suite.models.chain import caches, indexer, matmuls, tokenwise
from suite.models.chain.delta import delta_rule
from suite.models.chain.step import Chain

_SHORT_LENGTHS = 257, 70, 1
_LONGEST_REACH, _PAST_THE_REACH = 8192, 77
_UNCHAINED = "expanded", "draft", "head"


class _Parts:
    """A layer's parts by their roles, and the links that need nothing but one input."""

    def __init__(self, chain, layer):
        self.chain, self.all = chain, layer.parts

    def __getitem__(self, role):
        return next((it for it in self.all if getattr(it, "name", None) == role), None)

    def of_type(self, kind):
        return next((it for it in self.all if isinstance(it, kind)), None)

    def linear(self, role, x):
        parts = [it for it in self.all if isinstance(it, shapes.Linear) and it.name == role]
        return matmuls.linear(self.chain, parts, x) if parts else x

    def norm(self, role, x, **options):
        return tokenwise.norm(self.chain, self[role], x, **options) if self[role] or options else x


def chain_of(rig, model):
    """Through the commonest layer of each kind, and then the head."""
    reaches = [it.window or it.chunk or 0 for it in model.attention]
    reaches += [it.window or it.k or 0 for it in model.latent]
    longest = min(max([*reaches, _SHORT_LENGTHS[0]]), _LONGEST_REACH) + _PAST_THE_REACH
    chain = Chain(rig, model, [min(n, model.max_len) for n in (longest, *_SHORT_LENGTHS)])
    commonest = {}
    for layer in model.layers:
        commonest[layer.kind] = max(commonest.get(layer.kind, layer), layer, key=lambda x: x.count)
    layers = [layer for kind, layer in commonest.items() if layer.count and kind not in _UNCHAINED]
    layers += [commonest["head"]] if "head" in commonest else []

    hidden = next(it.k for it in layers[0].parts if isinstance(it, shapes.Linear))
    x = chain.given("x", chain.normal(chain.tokens, hidden), writable=True)
    residual = tokenwise.Residual(chain, hidden)
    for layer in layers:
        chain.layer, parts = layer.kind, _Parts(chain, layer)
        x = tokenwise.norm(chain, parts["norm"], x, residual)
        x = parts.norm("norm-after", _wiring_of(layer, parts)(chain, parts, x))
    return chain


def _wiring_of(layer, parts):
    if parts.of_type(shapes.Attention):
        return _attention
    if latent := parts.of_type(shapes.Latent):
        return _compressed if latent.window else _latent
    known = {"delta": _delta, "dense": _dense, "experts": _experts, "head": _head}
    return known.get(layer.kind, _projections)


def _projections(chain, parts, x):
    """Of a layer whose own kernel the suite lacks."""
    linears = (it for it in parts.all if isinstance(it, shapes.Linear) and it.batch == 1)
    for role in dict.fromkeys(it.name for it in linears):
        x = parts.linear(role, x)
    return x


def _attention(chain, parts, x):
    core, gating = parts.of_type(shapes.Attention), parts["output-gate"]
    (heads, kv_heads), (size, v_size) = core.heads, core.head_size
    widths = heads * size, heads * size * bool(gating), kv_heads * size, kv_heads * v_size
    q, gate, k, v = parts.linear("qkv", x).split(*widths)
    q, k, v = (parts.norm(f"{name}-norm", it) for name, it in zip("qkv", (q, k, v), strict=True))
    q, k = tokenwise.rope(chain, parts["rope"], q.heads(heads), k.heads(kv_heads))
    x = caches.paged_attention(chain, core, q, k, v.heads(kv_heads))
    if gating:
        x = tokenwise.gated_add(chain, gating, x, chain.fitted(gate, x.width))
    return parts.linear("out", x)


def _latent(chain, parts, x):
    core, absorbing = parts.of_type(shapes.Latent), parts["absorb-keys"]
    rank, rotary, down = absorbing.n, core.key_size - absorbing.n, parts.linear("down", x)
    narrow, key, key_end = down.split(down.width - core.key_size, rank, rotary)
    narrow = parts.norm("q-norm", narrow) if narrow.width else x
    q, q_end = parts.linear("q-up", narrow).heads(core.heads).split(absorbing.k, rotary)

    whole_q, whole_key = (
        chain.rows("q", core.heads, core.key_size),
        chain.rows("key", core.key_size),
    )
    parts.norm("kv-norm", key, out=whole_key[:, :rank])
    if rotary:
        ends = whole_q[..., rank:], whole_key[:, None, rank:]
        tokenwise.rope(chain, parts["rope"], q_end, key_end[:, None], into=ends)
    matmuls.per_head(chain, absorbing, q, whole_q[..., :rank])

    readers = ("sparse_attention", *indexer.OPERATIONS) if core.k else ("latent_attention",)
    cache = caches.LatentCache(chain, core, caches.Pages(chain, "latent_store", *readers))
    cache.store(whole_key)
    if not core.k:
        x = caches.latent_attention(chain, core, whole_q, cache)
    else:
        if part := parts.of_type(shapes.Indexer):
            queries = parts.linear("index-q", narrow).heads(part.heads)
            keys, weights = parts.linear("index-k", x).split(part.head_size, part.heads)
            chosen = indexer.choose(chain, part, cache.pages, queries, keys, weights)
        else:
            chosen = _newest(chain, cache, core.k)
        sources = [caches.listed_keys(chain, cache, chosen)]
        x = caches.sparse_attention(chain, core, whole_q, [cache], sources)
    values = chain.rows("values", core.heads * parts["absorb-values"].n)
    matmuls.per_head(chain, parts["absorb-values"], x, values.heads(core.heads))
    return parts.linear("out", values)


def _newest(chain, cache, k):
    lengths = torch.tensor(cache.pages.lengths)[:, None]
    positions = (lengths - k).clamp(min=0) + torch.arange(k)
    return chain.given("newest", positions.where(positions < lengths, -1).int())


def _compressed(chain, parts, x):
    """The suite lacks the compressor, so a row reads the newest of some older entries."""
    core, down = parts.of_type(shapes.Latent), parts.linear("down", x)
    narrow, key = down.split(down.width - core.key_size, core.key_size)
    q = parts.norm("head-norm", parts.linear("q-up", parts.norm("q-norm", narrow)))
    key = parts.norm("kv-norm", key)
    q, key = tokenwise.rope(chain, parts["rope"], q.heads(core.heads), key[:, None])
    held, sources = [], []
    for k, ratio in [(core.window, 1)] + [(core.k, core.ratio)] * bool(core.k):
        pages = caches.Pages(chain, "latent_store", "sparse_attention", ratio=ratio)
        held.append(cache := caches.LatentCache(chain, core, pages))
        sources.append(caches.listed_keys(chain, cache, _newest(chain, cache, k)))
    held[0].store(key[:, 0])
    x = caches.sparse_attention(chain, core, q, held, sources)
    x = tokenwise.rope(chain, parts["rope-back"], x)[0].map(lambda heads: heads.flatten(1))
    return parts.linear("out", parts.linear("out-group", x))


def _delta(chain, parts, x):
    core, wide = parts["delta"], parts.linear("qkvz", x)
    qkv, z = wide.split(core.channels, wide.width - core.channels)
    x = delta_rule(chain, core, qkv, *parts.linear("ba", x).split(core.heads[1], core.heads[1]))
    return parts.linear("out", tokenwise.gated_norm(chain, parts["gated-norm"], x, z))


def _dense(chain, parts, x, role=""):
    x = tokenwise.activation(chain, parts[f"{role}activation"], parts.linear(f"{role}up", x))
    return parts.linear(f"{role}down", x)


def _experts(chain, parts, x):
    count = matmuls.few_experts(parts["route"])
    logits = matmuls.linear(chain, [replace(parts["router"], n=count)], x)
    choice, routed = matmuls.route(chain, parts["route"], logits), parts.linear("narrow", x)
    if parts["experts"]:
        routed = matmuls.experts(chain, parts["experts"], count, routed, *choice)
    routed = parts.linear("widen", routed)
    if not parts["shared-sum"]:
        return routed
    gate = parts["shared-gate"] and parts.linear("shared-gate", x)
    shared = _dense(chain, parts, x, "shared-")
    return tokenwise.gated_add(chain, parts["shared-sum"], shared, gate, routed)


def _head(chain, parts, x):
    tokenwise.filter_logits(chain, parts.linear("head", x))
