"""The attention steps that serving a model takes, at that model's shapes."""

from functools import partial

from suite.attention.case import AttentionCase
from suite.common.batching import cut_to

_KEY_ELEMENTS = 2**25  # in a case, which the oracle holds several times over in float64


def attention_case(model, layer, requests, **fields):
    k_size, v_size = layer.head_size
    return AttentionCase(
        requests=cut_to(min(model.max_len, layer.most_keys), requests),
        heads=layer.heads,
        head_size=k_size if k_size == v_size else layer.head_size,
        page_size=model.page_size,
        dtype=model.dtype,
        fp8=model.fp8_cache and not layer.expanded,
        window=layer.window,
        chunk=layer.chunk,
        softcap=layer.softcap,
        scale=layer.scale,
        sinks=layer.sinks,
        **fields,
    )


def cases_of(model):
    for layer in model.attention:
        case, (query, kv) = partial(attention_case, model, layer), layer.heads
        keys = _KEY_ELEMENTS // max(layer.head_size)
        long = max(min(keys // kv // 2, model.max_len), 512)
        prefill_end = min(long, (layer.window or 0) + 1100)
        if layer.chunk:  # so that a prefill crosses the end of a chunk
            prefill_end = min(layer.chunk + 50, model.max_len)
        # Fewer KV heads where all would not fit, each with its real group of query heads.
        fitting = min(max(keys // model.max_len, 1), kv)
        longest = case([(1, model.max_len)]).but(heads=(query // kv * fitting, fitting))
        steps = {
            "short": case([(1, 70), (1, 33)]),
            "decode": case([(1, long), (1, long // 2 + 1), (1, 257), (1, 1)]),
            "decode-batch": case(
                [(1, 3 + row * long // 1024) for row in range(48)], pattern="noise"
            ),
            "verify": case([(4, long // 2 + 4), (4, 131)]),
            "prefill": case([(300, 300)], pattern="noise"),
            "mixed": case([(1, long // 4 + 1), (130, prefill_end), (17, 17)]),
            "longest": longest,
            "longest-census": longest.but(pattern="census"),
        }
        if steps["decode"].fp8:  # engines then hand some kernels fp8 queries too
            for name in "decode", "mixed":
                steps[f"{name}-fp8-queries"] = steps[name].but(fp8_queries=True)
        yield from ((f"{layer.name}-{name}", c) for name, c in steps.items())
