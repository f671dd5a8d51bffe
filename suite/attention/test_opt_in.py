"""The features that a backend opts in to: fp8 queries, and chunked attention."""

import pytest

from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = pytest.mark.attention

FP8 = Case(requests=((1, 1), (1, 129), (1, 320)), heads=(6, 1), fp8_queries=True)
MIXED = ((1, 400), (19, 19), (3, 66), (37, 300))


@named("splits", {"one-pass": 1, "own-policy": None})
@named(
    "case",
    {
        "decode": FP8.but(pattern="noise"),
        "verify": FP8.but(requests=((2, 2), (2, 129))),
        "mixed": FP8.but(requests=MIXED, heads=(2, 1), pattern="census"),
        "scored": FP8.but(window=69, softcap=9.0, sinks=True, pattern="landmarks"),
        "float16": FP8.but(dtype="float16", pattern="landmarks"),
    },
)
def test_fp8_queries(rig, case, splits):
    check(rig, ATTENTION, case.but(splits=splits))


@named(
    "case",
    {
        # https://github.com/flashinfer-ai/flashinfer/pull/3682
        "windowed-prefill": FP8.but(requests=((257, 257),), heads=(2, 1), window=100),
        "census": FP8.but(requests=((1, 12289),), heads=(16, 1), pattern="census"),
        # A sum that stays in a short accumulator stops growing.
        "like-values": FP8.but(requests=((1, 32768),), pattern="offset", splits=1),
        # Weights that are rounded to fp8 without being scaled up first are lost.
        "small-weights": FP8.but(requests=((1, 4100),), pattern="pedestal", splits=1),
    },
)
def test_fp8_queries_at_length(rig, case):
    check(rig, ATTENTION, case)


@named("splits", {"one-pass": 1, "3-segments": 3, "own-policy": None})
@named(
    "requests",
    {
        "decode": ((1, 383), (1, 384), (1, 385), (1, 700)),  # either side of a chunk's end
        "verify": ((4, 386), (3, 384), (2, 770)),
        "mixed": ((1, 760), (40, 400), (19, 19)),
    },
)
def test_chunk(rig, requests, splits):
    check(rig, ATTENTION, Case(requests=requests, heads=(4, 1), chunk=384, splits=splits))


@pytest.mark.parametrize("pattern", ["needles", "census"])
@named(
    "case",
    {
        "several-in-a-tile": Case(requests=((70, 90), (1, 17)), heads=(3, 1), chunk=16),
        "several-in-a-prefill": Case(requests=((300, 330),), heads=(1, 1), chunk=112),
        "longer-than-the-context": Case(requests=((20, 90), (1, 70)), heads=(4, 1), chunk=8192),
        "llama-4": Case(requests=((1, 16_000), (130, 8250)), heads=(5, 1), chunk=8192),
        "a-million-tokens-in": Case(
            requests=((40, 530), (1, 700)), heads=(2, 1), chunk=512, forgotten=2**20
        ),
    },
)
def test_chunk_size(rig, case, pattern):
    check(rig, ATTENTION, case.but(pattern=pattern))


def test_chunked_layer_after_one_with_a_window(rig):
    """Layers of both kinds share a step's batch."""
    check(rig, ATTENTION, Case(requests=((1, 250), (3, 100)), chunk=128, window_before=20))
