"""The fp8 cache, in DeepSeek V4's form and in that of DeepSeek V3.2 and GLM-5."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS
from suite.common.operation import check, context_of
from suite.indexer.case import AS_GIVEN, DENSE, TWO_LEVELS, IndexerCase
from suite.indexer.operations import K_STORE, LAYER, LOGITS, Q_QUANTIZE
from suite.indexer.pipeline import PIPELINE, WRITERS
from suite.indexer.pool import each_layout, usual_layout
from suite.indexer.vectors import QueryCase, StoreCase
from suite.naming import named

pytestmark = pytest.mark.indexer

KEYS = StoreCase(requests=((1, 10), (19, 19), (2, 65), (7, 131)), cache="fp8")
QUERIES = QueryCase(requests=((1, 10), (3, 200)), cache="fp8")
DECODE = IndexerCase(requests=((1, 150), (1, 64), (1, 33)), cache="fp8")
ODD_STRIDES = (Condition.ODD_STRIDES,)
each_form = pytest.mark.parametrize("turns", ["last-pairs", "first-pairs", "first-halves"])


@each_form
@each_layout
def test_key_layout(rig, layout, turns):
    check(rig, K_STORE, KEYS.but(layout=layout, turns=turns))


@pytest.mark.parametrize("turns", ["last-pairs", "first-halves"])
@named(
    "case",
    {
        "eps-decides": KEYS.but(sizes=(-14, -8)),
        "squares-beyond-fp16": KEYS.but(sizes=(8, 50)),
        "zeros": KEYS.but(zeros=True),
        "odd-strides": KEYS.but(also=ODD_STRIDES),
        "padding-between-real-rows": KEYS.but(dropped=(0, 2)),
        "slots-past-24-bits": KEYS.but(first_page=2**18 + 1, off=CONTIGUOUS),
    },
)
def test_keys(rig, case, turns):
    check(rig, K_STORE, case.but(turns=turns))


@each_form
@named(
    "case",
    {
        "around-the-least-scale": QUERIES.but(sizes=(-26, -12)),
        "huge": QUERIES.but(sizes=(20, 100)),
        "zeros": QUERIES.but(zeros=True),
        "odd-strides": QUERIES.but(also=ODD_STRIDES),
        # Some vectors' largest magnitude is exactly 448 times a power of two.
        "prefill": QUERIES.but(requests=((36, 40),), off=(Condition.HUGE_OFFSETS,)),
    },
)
def test_queries(rig, case, turns):
    check(rig, Q_QUANTIZE, case.but(turns=turns))


@each_layout
@pytest.mark.parametrize(
    "pattern", ["noise", "exact", "negative", "ties", "wide", "extremes", "rounded"]
)
def test_logits_pattern(rig, pattern, layout):
    check(rig, LOGITS, DECODE.but(pattern=pattern, layout=layout))


@named(
    "case",
    {
        "64-heads": DECODE.but(heads=64),
        "verify": DECODE.but(requests=((2, 130), (2, 65)), heads=64, off=AS_GIVEN),
        "decodes-then-prefills": DECODE.but(requests=((1, 70), (2, 9), (13, 70)), heads=64),
        "odd-strides": DECODE.but(also=ODD_STRIDES),
        "contiguous-at-huge-offsets": DECODE.but(off=(Condition.STRIDED_CACHE,)),
        "128K-beside-short-ones": DECODE.but(requests=((1, 40), (1, 2**17 + 1), (1, 900))),
        "every-code": DECODE.but(requests=((40, 400),), pattern="extremes"),
    },
)
def test_logits(rig, case):
    check(rig, LOGITS, case)


@named(
    "case",
    {
        "ties": DECODE.but(layers=DENSE, pattern="ties"),
        "top-2048": DECODE.but(requests=((1, 5000), (1, 2048), (1, 70)), layers=DENSE, k=2048),
        "gather": DECODE.but(layers=TWO_LEVELS, k=8, pool=4, gather=True),
        "masked": DECODE.but(layers=TWO_LEVELS, k=8, pool=4, gather=False),
    },
)
def test_layer(rig, case):
    check(rig, LAYER, case)


def test_recall(rig):
    layout = usual_layout(context_of(rig, PIPELINE.name), *map(rig.scope, WRITERS))
    case = DECODE.but(requests=((1, 3000), (200, 900)), layers=DENSE, layout=layout)
    check(rig, PIPELINE, case, large=True, smaller=case.but(requests=((1, 135), (9, 60)), k=8))
