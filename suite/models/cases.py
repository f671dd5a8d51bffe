"""The steps that serving a model takes, at that model's shapes."""

from functools import partial

import pytest

from suite.attention.case import AttentionCase
from suite.attention.step import check_attention
from suite.indexer.case import IndexerCase
from suite.indexer.step import check_indexer
from suite.indexer.writers import WriterCase, check_q_quantize
from suite.sconv.case import SconvCase
from suite.sconv.step import check_sconv

_KEY_ELEMENTS = 2**25  # in a case, which the oracle holds several times over in float64


def cases_of(model):
    """Each is a parameter: a function of the rig."""
    for subject, cases in ("attention", _attention), ("sconv", _sconv), ("indexer", _indexer):
        for name, check, case in cases(model):
            marks = getattr(pytest.mark, subject)
            yield pytest.param(partial(check, case=case), id=f"{model.name}-{name}", marks=marks)


def _within(longest, *requests):
    return tuple((min(new, longest), min(end, longest)) for new, end in requests)


def attention_case(model, layer, requests, **fields):
    k_size, v_size = layer.head_size
    return AttentionCase(
        requests=_within(min(model.max_len, layer.most_keys), *requests),
        heads=layer.heads,
        head_size=k_size if k_size == v_size else layer.head_size,
        dtype=model.dtype,
        fp8=model.fp8_cache,
        window=layer.window,
        softcap=layer.softcap,
        scale=layer.scale,
        sinks=layer.sinks,
        **fields,
    )


def _attention(model):
    for layer in model.attention:
        case, (query, kv) = partial(attention_case, model, layer), layer.heads
        keys = _KEY_ELEMENTS // max(layer.head_size)
        long = max(min(keys // kv // 2, model.max_len), 512)
        chunk_end = min(long, (layer.window or 0) + 1100)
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
            "mixed": case([(1, long // 4 + 1), (130, chunk_end), (17, 17)]),
            "longest": longest,
            "longest-census": longest.but(pattern="census"),
        }
        yield from ((f"{layer.name}-{name}", check_attention, c) for name, c in steps.items())


def _sconv(model):
    steps = {
        "decode": [(1, 1), (1, 2), (1, 101), (4, 1030)],
        "mixed": [(1, 9), (300, 300), (70, 200)],
    }
    for stream in model.convolutions:
        for name, requests in steps.items():
            case = SconvCase(
                requests=_within(model.max_len, *requests),
                heads=stream.heads,
                width=stream.width,
                taps=stream.taps,
                dtype=model.dtype,
                silu=False,
                residual=True,
            )
            yield f"sconv-{stream.heads}x{stream.width}-{name}", check_sconv, case


def _indexer(model):
    if not (indexer := model.indexer):
        return
    sizes = {"heads": indexer.heads, "head_size": indexer.head_size}
    queries = WriterCase(requests=_within(model.max_len, (1, 900), (9, 9)), **sizes)
    yield "indexer-queries", check_q_quantize, queries
    for ratio in indexer.ratios:
        layers, fields = [("dense", ratio)], {"k": indexer.k, **sizes}
        if indexer.candidates:
            layers += [("source", ratio), ("consumer", ratio)]
            fields["pool"], fields["candidate_block"] = indexer.candidates
        longest = min(model.max_len, indexer.most_tokens)
        steps = {"decode": [(1, longest), (1, 700)], "prefill": [(24, 3 * indexer.k * ratio)]}
        for name, requests in steps.items():
            case = IndexerCase(requests=_within(longest, *requests), layers=tuple(layers), **fields)
            yield f"indexer-ratio{ratio}-{name}", check_indexer, case
