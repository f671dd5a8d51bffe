"""The serving shapes that are timed, by name."""

import pytest

from suite.attention.case import AttentionCase
from suite.models.cases import attention_case
from suite.perf.attention import Attention
from suite.perf.sconv import Convolution, Metadata
from suite.perf.scoring import Logits, Topk
from suite.perf.writers import KStore, QQuantize

K = 1024
_MOST_CACHE_BYTES = 2**30


def _attention(*requests, heads=(32, 8), head_size=128):
    return Attention(case=AttentionCase(requests=requests, heads=heads, head_size=head_size))


WORKLOADS = {
    "attention-1x32K-8to1": _attention((1, 32 * K), heads=(8, 1)),
    "attention-1x8K": _attention((1, 8 * K)),
    "attention-1x128K": _attention((1, 128 * K)),
    "attention-8x8K": _attention(*[(1, 8 * K)] * 8),
    "attention-64x4K": _attention(*[(1, 4 * K)] * 64),
    "attention-11x16K-8to1": _attention(*[(1, 16 * K)] * 11, heads=(8, 1)),
    "attention-verify-2x32K-8to1": _attention(*[(4, 32 * K)] * 2, heads=(8, 1)),
    "attention-64K-and-31x1K": _attention((1, 64 * K), *[(1, K)] * 31),
    "attention-diffkv-8x16K": _attention(*[(1, 16 * K)] * 8, heads=(64, 4), head_size=(192, 128)),
    "logits-1x128K": Logits(requests=1, new=1, context=128 * K),
    "logits-16x32K": Logits(requests=16, new=1, context=32 * K),
    "logits-64x32K": Logits(requests=64, new=1, context=32 * K),
    "logits-verify-32x32K": Logits(requests=32, new=4, context=32 * K),
    "logits-prefill-2048x32K": Logits(requests=1, new=2048, context=32 * K),
    **{
        f"topk-{k}-of-{rows}x{width}K": Topk(rows=rows, width=width * K, k=k)
        for rows, width, k in [
            (8, 4, 512), (128, 4, 512), (8, 16, 2048), (64, 32, 512),
            (1, 128, 512), (2048, 32, 512),
        ]
    },
    "layer-1x128K": Logits(requests=1, new=1, context=128 * K, k=512),
    "layer-16x32K": Logits(requests=16, new=1, context=32 * K, k=512),
    "layer-64x32K": Logits(requests=64, new=1, context=32 * K, k=512),
    **{f"k-store-{tokens}": KStore(tokens=tokens) for tokens in (256, 8192)},
    **{f"q-quantize-{tokens}": QQuantize(tokens=tokens) for tokens in (64, 8192)},
    "sconv-64x1": Convolution(requests=64, new=1),
    "sconv-1x8192": Convolution(requests=1, new=8192),
    "metadata-500x1": Metadata(lengths=(1,) * 500),
    "metadata-1x2048": Metadata(lengths=(2048,)),
}  # fmt: skip


def of_model(model):
    for layer in model.attention:
        most_keys = _MOST_CACHE_BYTES // (2 * layer.heads[1] * sum(layer.head_size))
        for requests, context in (1, 128 * K), (32, 4 * K):
            context = min(context, model.max_len, most_keys // requests)
            case = attention_case(model, layer, [(1, context)] * requests)
            yield f"attention-{layer.name}-{requests}x{context}", Attention(case=case)
    for stream in model.convolutions:
        sizes = {"heads": stream.heads, "width": stream.width, "taps": stream.taps}
        for requests, new in (64, 1), (1, min(8192, model.max_len)):
            name = f"sconv-{stream.heads}x{stream.width}-{requests}x{new}"
            yield name, Convolution(requests=requests, new=new, **sizes)
    if indexer := model.indexer:
        sizes = {"heads": indexer.heads, "head_size": indexer.head_size, "k": indexer.k}
        for ratio in indexer.ratios:
            entries = min(model.max_len, 128 * K) // ratio
            yield (
                f"layer-ratio{ratio}-4x{entries}",
                Logits(requests=4, new=1, context=entries, **sizes),
            )


def subject_of(workload):
    subjects = {Attention: "attention", Convolution: "sconv", Metadata: "sconv"}
    return getattr(pytest.mark, subjects.get(type(workload), "indexer"))
