"""The records of the indexer's six operations."""

from functools import partial

from infercts.protocol import Condition
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation, one_step
from suite.indexer import axes, models, perf
from suite.indexer.case import ALL_LAYERS, DENSE, TWO_LEVELS, IndexerCase, draw_case
from suite.indexer.k_store import StoreStep
from suite.indexer.pool import LAYOUTS
from suite.indexer.problem import Problem
from suite.indexer.q_quantize import QueryStep
from suite.indexer.quantize import (
    QuantizeCase,
    QuantizeProblem,
    QuantizeStep,
    draw_quantize_case,
)
from suite.indexer.step import IndexerStep
from suite.indexer.topk import TopkCase, TopkStep, draw_rows, draw_topk_case
from suite.indexer.vectors import QueryCase, StoreCase, Vectors, draw_writer_case

K = 1024
_CDNA4_LAYOUT = {"preshuffled": "cdna4"}
_V32 = {"cache": "fp8", "heads": 64}

QUANTIZE = Operation(
    name="mxfp4_quantize",
    problem=QuantizeProblem,
    steps=one_step(QuantizeStep),
    typical=QuantizeCase(shape=(5, 3, 128)),
    axes=axes.QUANTIZE,
    crossing=axes.QUANTIZE_CROSSING,
    ragged=axes.QUANTIZE["width"]["96"],
    draw=draw_quantize_case,
    compile_shapes={"quantisation": QuantizeCase(shape=(64, 128)).under()},
    workloads={"quantize-16K": perf.quantize(16 * K, sm90=0.6)},
    of_model=models.quantize,
    unit_tests=[QuantizeCase(shape=(64, 128))],
)
TOPK = Operation(
    name="topk",
    problem=draw_rows,
    steps=one_step(TopkStep),
    typical=TopkCase(lengths=(600, 2100, 300)),
    axes=axes.TOPK,
    crossing=axes.TOPK_CROSSING,
    ragged=lambda case: axes.TOPK["lengths"]["ragged"](axes.TOPK["remainder"]["ragged"](case)),
    draw=draw_topk_case,
    compile_shapes={
        f"top {k} of {width:,}": TopkCase(lengths=(width,) * 4, k=k).under()
        for width, k in [(256, 32), (2**15, 512), (2**20, 2048)]
    },
    workloads={
        f"topk-{k}-of-{rows}x{width}K": perf.topk(rows, width * K, k, sm90=fraction)
        for rows, width, k, fraction in [
            (8, 4, 512, 0.07),
            (128, 4, 512, 0.07),
            (8, 16, 2048, 0.07),
            (64, 32, 512, 0.07),
            (1, 128, 512, 0.07),
            (2048, 32, 512, 0.5),
        ]
    },
    of_model=models.topk,
    unit_tests=[TopkCase(lengths=(4096, 300, 2500)), TopkCase(lengths=(40_000, 16_384))],
)
K_STORE = Operation(
    name="indexer_k_store",
    problem=Vectors,
    steps=one_step(StoreStep),
    typical=StoreCase(requests=((1, 10), (9, 9), (2, 65), (7, 131))),
    axes=axes.K_STORE,
    crossing=axes.K_STORE_CROSSING,
    only_on=_CDNA4_LAYOUT,
    draw=partial(draw_writer_case, StoreCase),
    compile_shapes={
        "K store": StoreCase(requests=((5, 70),), ratio=2).under(*SMALL_POOL),
        "K store, over 2 GiB": StoreCase(requests=((5, 70),), ratio=2).under(*LARGE_POOL),
        "K store, fp8": StoreCase(requests=((5, 70),), turns="first-halves").under(*LARGE_POOL),
    },
    workloads={
        "k-store-64": perf.k_store(64, sm90=0.2),
        "k-store-256": perf.k_store(256, sm90=0.2),
        "k-store-8192": perf.k_store(8192, sm90=0.6),
        "k-store-fp8-8192": perf.k_store(8192, "fp8", sm90=0.6),
    },
    of_model=models.keys,
    unit_tests=[
        StoreCase(requests=((70, 70), (9, 130)), sizes=(0, 0), layout=layout, ratio=ratio)
        for layout in LAYOUTS
        for ratio in (1, 2)
    ]
    + [StoreCase(requests=((70, 70),), sizes=(0, 0), turns="first-halves")],
)
Q_QUANTIZE = Operation(
    name="indexer_q_quantize",
    problem=Vectors,
    steps=one_step(QueryStep),
    typical=QueryCase(requests=((1, 10), (3, 200))),
    axes=axes.Q_QUANTIZE,
    crossing=axes.Q_QUANTIZE_CROSSING,
    draw=partial(draw_writer_case, QueryCase),
    compile_shapes={
        "Q quantisation": QueryCase(requests=((5, 70),)).under(*SMALL_POOL),
        "Q quantisation, fp8": QueryCase(requests=((5, 70),), turns="first-pairs").under(),
    },
    workloads={
        "q-quantize-64": perf.q_quantize(64, sm90=0.2),
        "q-quantize-8192": perf.q_quantize(8192, sm90=0.68),
        "q-quantize-fp8-8192": perf.q_quantize(8192, "fp8", sm90=0.78),
    },
    of_model=models.queries,
    unit_tests=[
        QueryCase(requests=((9, 70),), sizes=(0, 0), turns=turns)
        for turns in ("last-pairs", "first-halves")
    ],
)

_LOGITS = IndexerCase(requests=((1, 200), (1, 90))).under(*LARGE_POOL)
_LAYERS = _LOGITS.but(requests=((4, 2**16), (4, 100)), layers=TWO_LEVELS, k=512, pool=2048)
LOGITS = Operation(
    name="indexer_logits",
    problem=Problem,
    steps=one_step(IndexerStep),
    typical=IndexerCase(requests=((1, 150), (1, 33))),
    axes=axes.LOGITS,
    crossing=axes.LOGITS_CROSSING,
    only_on=_CDNA4_LAYOUT,
    draw=partial(draw_case, selects=False),
    compile_shapes={
        "logits": _LOGITS.under(*SMALL_POOL),
        "logits, over 2 GiB": _LOGITS,
        "logits, odd strides": _LOGITS.under(*SMALL_POOL, Condition.ODD_STRIDES),
        "logits, 8 heads of 64": _LOGITS.but(heads=8, head_size=64),
        "logits, prefill, 64 heads": _LOGITS.but(requests=((64, 200),), heads=64),
        "logits, fp8": _LOGITS.but(cache="fp8"),
        "logits, fp8, prefill, 64 heads": _LOGITS.but(requests=((64, 200),), heads=64, cache="fp8"),
    },
    workloads={
        "logits-1x128K": perf.scoring(1, 1, 128 * K, sm90=0.4, H200=0.35),
        "logits-16x32K": perf.scoring(16, 1, 32 * K, sm90=0.4),
        "logits-64x32K": perf.scoring(64, 1, 32 * K, sm90=0.4),
        "logits-verify-32x32K": perf.scoring(32, 4, 32 * K, sm90=0.4),
        "logits-prefill-2048x32K": perf.scoring(1, 2048, 32 * K, sm90=0.4),
        "logits-fp8-1x128K": perf.scoring(1, 1, 128 * K, **_V32),
        "logits-fp8-16x32K": perf.scoring(16, 1, 32 * K, **_V32),
        "logits-fp8-verify-32x32K": perf.scoring(32, 2, 32 * K, **_V32),
        "logits-fp8-prefill-2048x32K": perf.scoring(1, 2048, 32 * K, **_V32),
    },
    of_model=models.logits,
    unit_tests=[
        IndexerCase(requests=((2, 300), (2, 70)), layout=layout, fp4_dot=fp4_dot)
        for layout in LAYOUTS
        for fp4_dot in ("unpacked", "scaled")
    ]
    + [IndexerCase(requests=((2, 300), (2, 70)), cache="fp8", pattern="rounded")],
)
LAYER = Operation(
    name="indexer_layer",
    problem=Problem,
    steps=one_step(IndexerStep),
    typical=IndexerCase(requests=((1, 600), (1, 33)), layers=DENSE, k=512, pool=128),
    axes=axes.LAYER,
    crossing=axes.LAYER_CROSSING,
    only_on=_CDNA4_LAYOUT,
    draw=partial(draw_case, selects=True),
    compile_shapes={
        "dense, ratio 2": _LOGITS.but(layers=(("dense", 2),), k=512),
        "two levels, 64K": _LAYERS,
        "two levels, prefill": _LAYERS.but(requests=((32, 3000),)),
    },
    workloads={
        f"layer-{requests}x{end}K": perf.scoring(requests, 1, end * K, k=512, sm90=0.15)
        for requests, end in [(1, 128), (16, 32), (64, 32)]
    },
    of_model=models.layers,
    workloads_of_model=models.layer_workloads,
    unit_tests=[
        IndexerCase(requests=((1, 150), (9, 70)), layers=ALL_LAYERS, k=8, pool=4, gather=gather)
        for gather in (True, False)
    ],
)
OPERATIONS = [QUANTIZE, TOPK, K_STORE, Q_QUANTIZE, LOGITS, LAYER]
