"""What the builtin indexer promises beyond the contract: clear errors, and no repeated work."""

from unittest.mock import patch

import pytest
import torch

from infercts import IndexerBatch, IndexerQueries, PageLayout, Planning, Scope, Selection
from infercts.harness.cases.launches import watching_launches
from infercts.harness.cases.stage import Stage
from infercts.targets import target_named
from suite.common.case import Context
from suite.common.operation import check
from suite.indexer.case import ALL_LAYERS, IndexerCase
from suite.indexer.operations import K_STORE, LAYER, LOGITS, Q_QUANTIZE, TOPK
from suite.indexer.topk import TopkCase
from suite.selftest.kernels.test_builtin import builtin, call, ints, zeros  # noqa: F401

pytestmark = pytest.mark.selftest


def codes(*shape):
    return zeros(*shape, dtype=torch.uint8)


def counting(first, count):
    return ints(count) + torch.arange(first, first + count).to(ints(1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"values": codes(2, 32, 16)}, "heads of 32 elements, not of 64 or 128"),
        (lambda: {"scales": codes(2, 32, 2)}, "scales has 2 bytes a head"),
        (lambda: {"weights": zeros(2, 32)}, "weights must have dtype torch.float32"),
        (lambda: {"cache": codes(3, 64, 64)}, "a head of 128 takes 68"),
        (lambda: {"cache": codes(3, 48, 68)}, "a power of two"),
        (lambda: {"cache": codes(3, 64, 72)[..., :68]}, "each page of cache must be contiguous"),
        (lambda: {"cache": codes(3, 16, 68), "kind": "preshuffled"}, "a multiple of 32 entries"),
        (lambda: {"kind": "own"}, "must be 'natural' or 'preshuffled'"),
        (lambda: {"ends": ints(2) + 65}, "a row sees 65 entries, but max_seq_len allows 64"),
        (lambda: {"query_start_loc": counting(1, 3)}, "must rise from 0"),
        (lambda: {"num_decodes": 3}, "num_decodes is 3, but there are 2 requests"),
        (lambda: {"k": 10_000}, "k must be from 0 to 8192"),
        (lambda: {"candidates": ints(2, 3)}, "must be a power of two"),
        (lambda: {"block": 3}, "must divide a page's 64 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_step(rig, builtin, changes, cause):  # noqa: F811
    arguments = {
        "queries": IndexerQueries(codes(2, 32, 64), codes(2, 32, 4), zeros(2, 32).float()),
        "cache": codes(3, 64, 68),
        "layout": PageLayout("natural", 32),
        "batch": IndexerBatch(counting(0, 3), ints(2), ints(2, 1), ints(2), 1, 2, 1, 64),
        "selection": Selection(8, ints(2, 4)),
        "planning": Planning(rig.target, lambda shape, dtype: zeros(*shape, dtype=dtype)),
    }
    with pytest.raises(ValueError, match=cause):
        call(builtin.plan_indexer, arguments, changes())


def test_bad_input_to_the_bare_operations(builtin):  # noqa: F811
    with pytest.raises(ValueError, match="a multiple of 32, not 48"):
        builtin.mxfp4_quantize(zeros(2, 48), codes(2, 24), codes(2, 1))
    with pytest.raises(ValueError, match="lengths has rows = 3, but logits has 2"):
        builtin.topk(zeros(2, 9).float(), ints(3), ints(2, 4))


@pytest.mark.parametrize("rotary", [2, 40, 128])
@pytest.mark.parametrize("operation", [K_STORE, Q_QUANTIZE], ids=["k-store", "q-quantize"])
def test_other_rotary_sizes(rig_with, operation, rotary):
    check(rig_with("builtin"), operation, operation.typical.but(requests=((3, 70),), rotary=rotary))


@pytest.mark.parametrize("k", [2049, 8192])
def test_k_past_2048(rig_with, k):
    check(rig_with("builtin"), TOPK, TopkCase(lengths=(k - 1, k + 1, 20_000), k=k))


@pytest.mark.parametrize(("width", "k"), [(20_000, 64), (33_000, 512)])
def test_shortlists_serve_for_ordinary_scores(builtin, width, k):  # noqa: F811
    """If not, the fallback runs: it is right but slow, and no case would try the lists."""
    from infercts.kernels.indexer import topk

    scores = torch.randn(1, width, generator=torch.Generator().manual_seed(k)).to(ints(1).device)
    lists, cutting = ints(topk.most_list_words(1, width)), topk._cutting(1, width, k)
    topk.launch_topk(scores, ints(1) + width, ints(1, k), lists)
    listed, bounds = lists[: cutting.list_words].split([cutting.tile, cutting.slices])
    best = scores[0].topk(k)
    assert torch.isin(best.indices, listed).all()
    assert bounds.view(torch.float32).max() <= best.values[-1]


def test_hoppers_twins_differ_in_their_instructions_alone(rig, builtin):  # noqa: F811
    """With other warps or tiles, they would round their sums differently."""
    context = Context(builtin, Scope(), target_named("sm90"))
    case = IndexerCase(requests=((4, 70),), fp4_dot="unpacked").settled(context)

    def options(on_hopper):
        stage = Stage(frozenset(), rig.device, rig.seed)
        with (
            patch("infercts.kernels.hopper.is_active", lambda: on_hopper),
            patch("infercts.kernels.indexer.layers.score") as score,
        ):
            (step,) = LOGITS.steps_of(case, rig.seed, context)(stage)
            step.launch(step.plan())
        return score[()].call_args.kwargs

    assert options(True) == options(False) | {"HOPPER": True, "launch_pdl": True}


def test_two_consumers_share_one_gather_list(rig_with):
    case = IndexerCase(requests=((1, 90),), layers=ALL_LAYERS, k=6, pool=2, gather=True)
    launched = []
    with watching_launches(launched.append):
        check(rig_with("builtin"), LAYER, case)
    assert (launched.count("score"), launched.count("list_candidates")) == (4, 1)
