"""The builtin's default plan. Host code only, on tensors with no contents that it could read."""

import pytest
import torch

from infercts import AttentionBatch, Scoring
from infercts.kernels.attention.shares import plan_shares
from infercts.targets import target_named
from suite.naming import named

pytestmark = pytest.mark.attention


def plan_for(requests=1, new=1, keys=2**17, heads=(8, 1), window=None, target="sm90"):
    def empty(shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, cache = empty((requests * new, heads[0], 128)), empty((1, 16, heads[1], 128))
    indices = (empty(shape, torch.int32) for shape in (requests + 1, requests, (requests, 1)))
    batch, scoring = AttentionBatch(*indices, new, keys), Scoring(1.0, window)
    return plan_shares(q, cache, cache, batch, scoring, target_named(target), empty)


@named(
    "example",
    {
        "fills-132-units-twice": ({}, 264),
        "heads-divide-the-card": ({"heads": (32, 8)}, 33),
        "blocks-of-rows-do-too": ({"heads": (128, 1), "new": 3}, 44),
        "any-count-of-requests": ({"requests": 1024}, 264),
        "two-tiles-a-share": ({"requests": 3, "keys": 257}, 6),
        "only-the-window-counts": ({"window": 1023, "new": 2}, 5),
        "two-shares": ({"heads": (132, 132)}, 2),
        "longest-verify": ({"heads": (1, 1), "new": 16}, 264),
    },
)
def test_shares_fill_the_card_once(example):
    step, shares = example
    plan = plan_for(**step)
    assert plan.shares == shares
    assert plan.scratch.output.shape[::2] == (step.get("new", 1), 2 * shares)


@named(
    "step",
    {
        "short-contexts": {"requests": 9, "keys": 256},
        "short-window": {"window": 128},
        "prefill": {"new": 17},
        "very-many-requests": {"requests": 1025},
        "heads-fill-the-card": {"heads": (133, 133)},
        "no-tokens": {"new": 0},
    },
)
def test_one_pass_where_shares_would_not_pay(step):
    plan = plan_for(**step)
    assert (plan.shares, plan.scratch) == (None, None)
