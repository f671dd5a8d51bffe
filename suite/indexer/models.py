"""The indexer's steps that serving a model takes, at that model's shapes."""

from functools import wraps

from suite.common.batching import cut_to
from suite.indexer import perf
from suite.indexer.case import IndexerCase
from suite.indexer.quantize import QuantizeCase
from suite.indexer.topk import TopkCase
from suite.indexer.vectors import QueryCase, StoreCase


def _if_indexed(cases):
    """Also passes the model's indexer, and its heads and cache as fields of a case."""

    @wraps(cases)
    def of_model(model):
        indexer = model.indexer
        for number, cache in enumerate(indexer.caches if indexer else ()):
            fields = {"heads": indexer.heads, "head_size": indexer.head_size, "cache": cache}
            for name, case in cases(model, indexer, block=indexer.page_size, **fields):
                yield f"{name}-{cache}" if number else name, case

    return of_model


@_if_indexed
def quantize(model, indexer, cache, **_):
    if cache == "mxfp4":
        shape = 9, indexer.heads, indexer.head_size
        yield "indexer-quantize", QuantizeCase(shape=shape, dtype=model.dtype)


@_if_indexed
def topk(model, indexer, cache, **_):
    longest = min(model.max_len, indexer.most_tokens) // min(indexer.ratios)
    if cache == indexer.caches[0]:
        yield "indexer-topk", TopkCase(lengths=(longest, min(longest, 700)), k=indexer.k)


@_if_indexed
def queries(model, indexer, **sizes):
    requests = cut_to(model.max_len, [(1, 900), (9, 9)])
    yield "indexer-queries", QueryCase(requests=requests, turns=indexer.rotary, **sizes)


@_if_indexed
def keys(model, indexer, **sizes):
    requests = cut_to(model.max_len, [(1, 900), (70, 70)])
    for ratio in indexer.ratios:
        case = StoreCase(requests=requests, ratio=ratio, turns=indexer.rotary, **sizes)
        yield f"indexer-ratio{ratio}-keys", case


@_if_indexed
def logits(model, indexer, **sizes):
    case = IndexerCase(requests=cut_to(model.max_len, [(1, 4100), (1, 700)]), **sizes)
    for ratio in indexer.ratios:
        yield f"indexer-ratio{ratio}-logits", case.at_ratio(ratio)


@_if_indexed
def layers(model, indexer, **sizes):
    longest = min(model.max_len, indexer.most_tokens)
    for ratio in indexer.ratios:
        roles, fields = ["dense"], {"k": indexer.k, **sizes}
        if indexer.candidates:
            roles += ["source", "consumer"]
            fields["pool"], fields["candidate_block"] = indexer.candidates
        fields["layers"] = tuple((role, ratio) for role in roles)
        steps = {"decode": [(1, longest), (1, 700)], "prefill": [(24, 3 * indexer.k * ratio)]}
        for name, requests in steps.items():
            yield (
                f"indexer-ratio{ratio}-{name}",
                IndexerCase(requests=cut_to(longest, requests), **fields),
            )


@_if_indexed
def layer_workloads(model, indexer, block, **sizes):
    for ratio in indexer.ratios:
        entries = min(model.max_len, 2**17) // ratio
        yield f"layer-ratio{ratio}-4x{entries}", perf.scoring(4, 1, entries, indexer.k, **sizes)
