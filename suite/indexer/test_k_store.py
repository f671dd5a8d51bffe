"""The fused K store: every byte of its pages, and every byte between them."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS, PLAIN
from suite.common.operation import check
from suite.common.properties import check_drawn, matches_the_oracle, property_test
from suite.indexer.operations import K_STORE
from suite.indexer.pool import each_layout
from suite.indexer.vectors import FAR_POSITIONS
from suite.indexer.vectors import StoreCase as Case
from suite.naming import named

pytestmark = pytest.mark.indexer

MIXED = Case(requests=((1, 10), (35, 35), (2, 65), (7, 131)))
each_ratio = pytest.mark.parametrize("ratio", [1, 2])


@each_ratio
@pytest.mark.parametrize("block", [128, 64])
def test_whole_contexts(rig, block, ratio):
    check(rig, K_STORE, Case(requests=((700, 700), (333, 333)), block=block, ratio=ratio))


@each_layout
@pytest.mark.parametrize(("heads", "head_size"), [(32, 128), (16, 128), (64, 128), (16, 64)])
def test_layout(rig, heads, head_size, layout):
    """The preshuffled order depends on the heads of the queries."""
    case = Case(requests=((70, 70), (9, 130)), heads=heads, head_size=head_size, layout=layout)
    check(rig, K_STORE, case)


@each_ratio
@named(
    "requests",
    {
        "no-tokens": ((0, 0),),
        "one-token": ((1, 1),),
        # By their places in a page, the last two rows look like one group.
        "decode": ((1, 63), (1, 64), (1, 65), (1, 66), (1, 257), (1, 2)),
        "resumed-inside-a-group": ((4, 9), (3, 128), (1, 4)),
        "late-positions": ((3, 2**16 + 2), (2, 2**15 + 1)),
        "long-prefill": ((8192, 8192),),
    },
)
def test_batch(rig, requests, ratio):
    check(rig, K_STORE, Case(requests=requests, ratio=ratio))


def test_positions_past_a_million(rig):
    check(rig, K_STORE, Case(**FAR_POSITIONS))


@named(
    "case",
    {
        "eps-decides": MIXED.but(sizes=(-14, -8)),
        "large-eps": MIXED.but(eps=0.5),
        "squares-beyond-fp16": MIXED.but(sizes=(8, 50)),
        "zeros": MIXED.but(zeros=True),
        "bf16-table-and-weight": MIXED.but(small_dtype="bfloat16"),
        "bf16-table-alone": MIXED.but(small_dtype="bfloat16", other_weights=True),
        "bf16-weight-alone": MIXED.but(other_weights=True),
    },
)
def test_numerics(rig, case):
    check(rig, K_STORE, case)


@named(
    "case",
    {
        "plain": MIXED.but(off=PLAIN),
        "contiguous": MIXED.but(off=CONTIGUOUS),
        "contiguous-at-huge-offsets": MIXED.but(off=(Condition.STRIDED_CACHE,)),
        "odd-strides": MIXED.but(also=(Condition.ODD_STRIDES,)),
        "reuse": MIXED.but(also=(Condition.REUSE,)),
        "padding-between-real-rows": MIXED.but(dropped=(0, 2)),
        "slots-past-24-bits": MIXED.but(first_page=2**18 + 1, off=CONTIGUOUS),
        "keys-at-huge-offsets": MIXED.but(far="input", off=(Condition.PADDING,)),
        "table-at-huge-offsets": MIXED.but(far="table"),
    },
)
def test_serving(rig, case):
    check(rig, K_STORE, case)


@each_layout
@pytest.mark.parametrize("draw", range(6))
def test_seeded(rig, draw, layout):
    check_drawn(rig, K_STORE, layout=layout)


test_any_step_matches_the_oracle = property_test(matches_the_oracle(K_STORE))
