"""Fused Q RoPE and quantisation, which must give the bytes of the two done apart.

https://github.com/ROCm/aiter/pull/3451
"""

import pytest

from infercts.protocol import Condition
from suite.common.case import PLAIN
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.indexer.operations import Q_QUANTIZE
from suite.indexer.vectors import FAR_POSITIONS
from suite.indexer.vectors import QueryCase as Case
from suite.naming import named

pytestmark = pytest.mark.indexer

MIXED = Case(requests=((1, 10), (5, 5), (3, 200)))


@named(
    "case",
    {
        "no-tokens": Case(requests=((0, 0),)),
        "one-token": Case(requests=((1, 1),)),
        "late-positions": Case(requests=((3, 2**16 + 2), (2, 2**15 + 1))),
        "positions-past-a-million": Case(**FAR_POSITIONS),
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
    check(rig, Q_QUANTIZE, case)


@pytest.mark.parametrize(
    ("heads", "head_size"), [(1, 128), (24, 128), (49, 128), (64, 128), (32, 64)]
)
def test_heads(rig, heads, head_size):
    check(rig, Q_QUANTIZE, MIXED.but(heads=heads, head_size=head_size))


test_seeded = seeded_test(Q_QUANTIZE, 6)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(Q_QUANTIZE))
