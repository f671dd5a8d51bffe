"""Fused Q RoPE and quantisation, which must give the bytes of the two done apart.

https://github.com/ROCm/aiter/pull/3451
"""

import random
from functools import partial

import pytest

from infercts.harness.cases.explore import explore
from infercts.protocol import Condition
from suite.drawing import PLAIN
from suite.indexer.writers import FAR_POSITIONS, check_q_quantize, draw_writer_case
from suite.indexer.writers import WriterCase as Case
from suite.naming import named

pytestmark = pytest.mark.indexer

MIXED = Case(requests=((1, 10), (5, 5), (3, 200)))


@named(
    "case",
    {
        "no-tokens": Case(requests=((0, 0),)),
        "one-token": Case(requests=((1, 1),)),
        "late-positions": Case(requests=((3, 2**16 + 2), (2, 2**15 + 1))),
        "positions-past-a-million": FAR_POSITIONS,
        "long-prefill": Case(requests=((2100, 2100),), off=(Condition.HUGE_OFFSETS,)),
        "tiny": MIXED.but(sizes=(-100, -20)),
        "huge": MIXED.but(sizes=(20, 100)),
        "zeros": MIXED.but(zeros=True),
        "bf16-table-and-weights": MIXED.but(small_dtype="bfloat16"),
        "bf16-table-alone": MIXED.but(small_dtype="bfloat16", other_weights=True),
        "bf16-weights-alone": MIXED.but(other_weights=True),
        "plain": MIXED.but(off=PLAIN),
        "odd-strides": MIXED.but(also=(Condition.ODD_STRIDES,)),
        "reuse": MIXED.but(also=(Condition.REUSE,)),
        "queries-at-huge-offsets": MIXED.but(far="input"),
        "table-at-huge-offsets": MIXED.but(far="table"),
    },
)
def test_step(rig, case):
    check_q_quantize(rig, case)


@pytest.mark.parametrize(
    ("heads", "head_size"), [(1, 128), (24, 128), (49, 128), (64, 128), (32, 64)]
)
def test_heads(rig, heads, head_size):
    check_q_quantize(rig, MIXED.but(heads=heads, head_size=head_size))


@pytest.mark.parametrize("draw", range(6))
def test_seeded(rig, draw):
    choose = random.Random(rig.seed).choice
    check_q_quantize(rig, draw_writer_case(choose, rig.scope("indexer_q_quantize")))


def test_any_step_matches_the_oracle(rig):
    draw = partial(draw_writer_case, scope=rig.scope("indexer_q_quantize"))
    explore(rig, Case, draw, partial(check_q_quantize, rig))
