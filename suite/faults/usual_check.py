"""What kernels' own unit tests do: normal noise, contiguous inputs, atol = rtol = 1e-2.

Each feature has a case, and pages are shuffled, as in the better ones. Memory is fresh, and no
access is checked. pytest collects this file only when it is named.
"""

import pytest
import torch

from infercts.harness.cases.checks import Mismatch
from infercts.protocol import Condition
from suite.attention import patterns
from suite.attention import step as attention
from suite.attention.case import AttentionCase
from suite.indexer import step as indexer
from suite.indexer import test_quantize as quantize
from suite.indexer import test_topk as topk
from suite.indexer import writers
from suite.indexer.case import ALL_LAYERS, IndexerCase
from suite.sconv import step as sconv
from suite.sconv.case import SconvCase
from suite.sconv.metadata import MetadataCase, check_metadata

TOLERANCE = 1e-2
OFF = tuple(set(Condition) - {Condition.SHUFFLED_PAGES})
each_layout = pytest.mark.parametrize("layout", ["natural", "preshuffled"])


@pytest.fixture(autouse=True)
def _flat_tolerance(monkeypatch):
    def assert_close(name, got, want, *_):
        if not torch.allclose(got.double(), want.double(), atol=TOLERANCE, rtol=TOLERANCE):
            raise Mismatch(f"{name} is not close")

    def normal(case, draws, new, keys, scale):
        return patterns.normal_operands(case, draws, new, keys)

    for module in attention, sconv, indexer, writers:
        monkeypatch.setattr(module, "assert_within", assert_close)
    monkeypatch.setattr(indexer, "LAYER_TOLERANCE", TOLERANCE)
    monkeypatch.setitem(patterns.PATTERNS, "normal", normal)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"requests": ((1, 4100),), "heads": (8, 1), "splits": None},
        {"requests": ((1, 528), (5, 18), (129, 463)), "heads": (4, 2), "splits": 1},
        {"requests": ((4, 300), (4, 77)), "dtype": "float16", "head_size": 64},
        {"window": 128, "splits": 1},
        {"window": 128, "softcap": 30.0, "sinks": True},
        {"fp8": True, "sinks": True, "splits": 1},
        {"head_size": (192, 128), "page_size": 64},
    ],
)
def test_attention(rig, fields):
    case = AttentionCase(requests=((1, 523), (1, 37), (1, 211)), heads=(4, 1), off=OFF)
    case = case.but(**{"pattern": "normal", "splits": 4, **fields}).settled(
        rig.scope("paged_attention")
    )
    attention.check_attention(rig, case.but(scale=case.sizes[0] ** -0.5))


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("requests", [((1, 9), (1, 30)), ((21, 21), (3, 17), (9, 50))])
def test_sconv(rig, requests, extras):
    case = SconvCase(requests=requests, silu=extras, residual=extras, off=OFF)
    sconv.check_sconv(rig, case)
    check_metadata(rig, MetadataCase(lengths=tuple(new for new, _ in requests), off=OFF))


def test_indexer_quantize(rig):
    quantize.check(rig, quantize.Case(shape=(64, 128), off=OFF))
    writers.check_q_quantize(rig, writers.WriterCase(requests=((9, 70),), sizes=(0, 0), off=OFF))


@each_layout
@pytest.mark.parametrize("ratio", [1, 2])
def test_indexer_k_store(rig, layout, ratio):
    case = writers.WriterCase(requests=((70, 70), (9, 130)), sizes=(0, 0), off=OFF)
    writers.check_k_store(rig, case.but(layout=layout, ratio=ratio))


@pytest.mark.parametrize("lengths", [(4096, 300, 2500), (40_000, 16_384)])
def test_indexer_topk(rig, lengths):
    topk.check(rig, topk.Case(lengths=lengths, off=OFF))


@each_layout
@pytest.mark.parametrize("fp4_dot", ["unpacked", "scaled"])
def test_indexer_logits(rig, layout, fp4_dot):
    case = IndexerCase(requests=((2, 300), (2, 70)), layout=layout, fp4_dot=fp4_dot, off=OFF)
    indexer.check_indexer(rig, case)


@pytest.mark.parametrize("gather", [True, False])
def test_indexer_layers(rig, gather):
    case = IndexerCase(requests=((1, 150), (9, 70)), layers=ALL_LAYERS, k=8, pool=4, off=OFF)
    indexer.check_indexer(rig, case.but(gather=gather))
