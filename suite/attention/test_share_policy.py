"""The builtin's default plan. Host code only, on tensors with no contents that it could read."""

import pytest
import torch

from infercts import AttentionBatch, Scoring
from infercts.kernels.attention.shares import plan_shares
from infercts.targets import target_named
from suite.naming import named

pytestmark = pytest.mark.attention


def plan_for(
    requests=1, new=1, keys=2**17, heads=(8, 1), window=None, chunk=None, target="sm90", size=128
):
    def empty(shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, cache = empty((requests * new, heads[0], size)), empty((1, 16, heads[1], size))
    indices = (empty(shape, torch.int32) for shape in (requests + 1, requests, (requests, 1)))
    batch, scoring = AttentionBatch(*indices, new, keys), Scoring(1.0, window, chunk=chunk)
    return plan_shares(q, cache, cache, batch, scoring, target_named(target), empty)


@named(
    "example",
    {
        "fills-132-units-twice": ({}, 264),
        "three-programs-a-unit": ({"requests": 4}, 3 * 132),
        "most-small-shares-of-a-request": ({"keys": 2**14}, 128),
        "large-tiles-beyond-that": ({"keys": 2**14 + 1}, 65),
        "heads-divide-the-card": ({"heads": (32, 8)}, 49),
        "large-blocks-fill-it-once": ({"heads": (128, 1), "new": 3}, 132),
        "any-count-of-requests": ({"requests": 1024}, 3 * 132),
        "two-tiles-a-share": ({"requests": 3, "keys": 257}, 9),
        "only-the-window-counts": ({"window": 1023, "new": 2}, 9),
        "two-shares": ({"heads": (132, 132), "size": 64}, 2),
        "longest-verify": ({"heads": (1, 1), "new": 16}, 264),
        "prefill-over-a-context": ({"new": 17}, 132),
        "many-prefills": ({"requests": 2, "new": 4096, "keys": 4096}, 2 * 132),  # two rounds
        "only-the-chunk-counts": ({"chunk": 1024}, 9),
    },
)
def test_shares_fill_the_card_once(example):
    step, shares = example
    plan = plan_for(**step)
    assert plan.shares == shares
    assert plan.scratch.segments == 2 * shares


@named("example", {"decode": (1, 8, 1), "prefill": (999, 8, 17), "ragged": (999, 3, 44)})
def test_scratch_holds_the_tokens_of_one_block(example):
    new, group, tokens = example
    assert plan_for(requests=2, new=new, heads=(group, 1)).scratch.rows == tokens


@named(
    "step",
    {
        "short-contexts": {"requests": 9, "keys": 256},
        "short-window": {"window": 128},
        "prefill-fills-the-card": {"new": 8192},
        "prefill-with-no-context": {"new": 1024, "keys": 1024},
        "very-many-requests": {"requests": 1025},
        "heads-fill-the-card": {"heads": (133, 133)},
        "no-tokens": {"new": 0},
    },
)
def test_one_pass_where_shares_would_not_pay(step):
    plan = plan_for(**step)
    assert (plan.shares, plan.scratch) == (None, None)
