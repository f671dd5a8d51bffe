"""What the builtin planners say that a step needs is what torch's allocator gives out for it."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from infercts import (
    AttentionBatch,
    IndexerBatch,
    IndexerQueries,
    PageLayout,
    Planning,
    Scoring,
    Selection,
)

pytestmark = [pytest.mark.platform, pytest.mark.silicon, pytest.mark.usefixtures("probes")]


@contextmanager
def metered():
    """Bytes as they were requested, before the allocator rounds them."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    used, before = SimpleNamespace(), torch.cuda.memory_stats()["requested_bytes.all.current"]
    yield used
    after = torch.cuda.memory_stats()
    used.held, used.peak = (after[f"requested_bytes.all.{x}"] - before for x in ("current", "peak"))


def on_card(shape, dtype):
    return torch.empty(tuple(shape), dtype=dtype, device="cuda")


def zeros(dtype, *shape):
    return on_card(shape, dtype).zero_()


def lengths(requests, new, tokens, page_size):
    return {
        "query_start_loc": (torch.arange(requests + 1, dtype=torch.int32) * new).cuda(),
        "seq_lens": zeros(torch.int32, requests) + tokens,
        "block_table": zeros(torch.int32, requests, tokens // page_size),
        "max_query_len": new,
        "max_seq_len": tokens,
    }


@pytest.mark.parametrize(("requests", "new"), [(1, 1), (11, 4)])
def test_attention(rig, requests, new):
    from infercts.kernels.attention.launch import paged_attention
    from infercts.kernels.attention.plan import SegmentPlanner

    q, out = zeros(torch.bfloat16, 2, requests * new, 8, 128)
    k, v = zeros(torch.bfloat16, 2, 1, 16, 1, 128)
    batch = AttentionBatch(**lengths(requests, new, 4096, 16))
    heads = {"query_heads": 8, "kv_heads": 1, "k_size": 128, "v_size": 128}
    with metered() as used:
        planner = SegmentPlanner(rig.target, on_card, **heads, max_requests=16, drafts=3)
        plan = planner.plan(requests, len(q), new, windowed=False)
        paged_attention(q, k, v, out, batch, Scoring(scale=0.1), plan)
    rig.figures["planned bytes"] = planner.nbytes
    assert plan.scratch is not None
    assert used.held == used.peak == planner.nbytes


@pytest.mark.parametrize(("requests", "new", "decodes"), [(8, 4, 8), (2, 300, 0)])
def test_indexer(rig, requests, new, decodes):
    from infercts.kernels.indexer.layers import indexer_layer
    from infercts.kernels.indexer.plan import IndexerPlanner

    rows, tokens = requests * new, 2**16
    codes = (zeros(torch.uint8, rows, 32, size) for size in (64, 4))
    queries = IndexerQueries(*codes, zeros(torch.float32, rows, 32))
    ends = (torch.arange(tokens - new, tokens, dtype=torch.int32) + 1).repeat(requests).cuda()
    batch = IndexerBatch(
        **lengths(requests, new, tokens, 64), ends=ends, ratio=1, num_decodes=decodes
    )
    cache, layout = zeros(torch.uint8, 1, 64, 68), PageLayout(rig.target.indexer_layout, 32)
    selection, out = Selection(512, zeros(torch.int32, rows, 2048)), zeros(torch.int32, rows, 512)
    with metered() as used:
        planner = IndexerPlanner(Planning(rig.target, on_card, logits_budget=2**25), 32, selection)
        plan = planner.plan(batch)
        for role in "source", "consumer":
            indexer_layer(queries, cache, layout, out, batch, selection, role, plan)
    rig.figures["planned bytes"] = planner.nbytes
    assert used.held == used.peak == planner.nbytes
