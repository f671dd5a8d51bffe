"""Paged logits, read in place from either layout."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS, PLAIN
from suite.common.operation import check
from suite.common.properties import check_drawn, matches_the_oracle, property_test
from suite.indexer.case import AS_GIVEN
from suite.indexer.case import IndexerCase as Case
from suite.indexer.operations import LOGITS
from suite.indexer.pool import each_layout
from suite.naming import named

pytestmark = pytest.mark.indexer

DECODE = Case(requests=((1, 150), (1, 64), (1, 33)))
each_ratio = pytest.mark.parametrize("ratio", [1, 2])


def on(*targets):
    return [getattr(pytest.mark, target) for target in targets]


@pytest.mark.parametrize("pattern", ["noise", "exact", "negative", "ties", "wide", "extremes"])
@pytest.mark.parametrize(
    ("layout", "fp4_dot"),
    [
        ("natural", "unpacked"),
        # Triton 3.6 cannot build dot_scaled for gfx942.
        pytest.param("natural", "scaled", marks=on("sm90", "sm120", "sm121", "cdna4")),
        pytest.param("preshuffled", "unpacked", marks=on("cdna4")),
        pytest.param("preshuffled", "scaled", marks=on("cdna4")),
    ],
)
def test_pattern(rig, layout, fp4_dot, pattern):
    check(rig, LOGITS, DECODE.but(pattern=pattern, layout=layout, fp4_dot=fp4_dot))


@each_layout
@pytest.mark.parametrize(
    ("heads", "head_size"),
    [(32, 64), (16, 128), (8, 64), (24, 128), (49, 128), (64, 128), (1, 128)],
)
def test_heads(rig, heads, head_size, layout):
    """https://github.com/deepseek-ai/DeepGEMM/pull/434"""
    check(rig, LOGITS, DECODE.but(heads=heads, head_size=head_size, layout=layout))


@each_layout
@each_ratio
@pytest.mark.parametrize("block", [64, 128, 256])
def test_page_size(rig, block, ratio, layout):
    case = Case(requests=((1, 2 * block + 3), (1, block)), block=block, layout=layout)
    check(rig, LOGITS, case.at_ratio(ratio))


@each_ratio
@named(
    "case",
    {
        "no-tokens": Case(requests=((0, 0),)),
        "first-tokens": Case(requests=((1, 1), (1, 2), (1, 3))),
        "native": Case(requests=((3, 130), (3, 65), (3, 3)), off=AS_GIVEN),
        "native-padded": Case(requests=((2, 129), (2, 64)), off=(Condition.EMPTY_REQUESTS,)),
        "ragged": Case(requests=((2, 70), (1, 128), (5, 66))),
        "ragged-in-a-native-shape": Case(requests=((2, 70), (0, 0), (2, 9), (1, 3)), off=AS_GIVEN),
        "prefill": Case(requests=((21, 21), (10, 135))),
        "decodes-then-prefills": Case(requests=((1, 70), (2, 9), (13, 70), (1, 5))),
        "shared-prefix": Case(
            requests=((1, 300), (2, 400), (9, 330), (20, 270)), shared_prefix=256
        ),
        "1100-rows": Case(requests=tuple((4, 4 + n * 37 % 70) for n in range(275)), off=AS_GIVEN),
        "300-requests": Case(requests=tuple((1, 1 + n * 37 % 300) for n in range(300))),
        "128K-beside-short-ones": Case(requests=((1, 40), (1, 2**17 + 1), (1, 900))),
        "long-verify": Case(requests=((4, 33_000), (4, 9000)), off=AS_GIVEN),
        "long-prefill": Case(requests=((300, 2400),)),
    },
)
def test_batch(rig, case, ratio):
    check(rig, LOGITS, case.at_ratio(ratio))


@pytest.mark.parametrize("splits", [1, 2, 5, 16])
def test_slices_cover_every_entry(rig, splits):
    check(rig, LOGITS, Case(requests=((1, 600), (1, 1), (1, 129)), splits=splits))


@named(
    "case",
    {
        "plain": DECODE.but(off=PLAIN),
        "contiguous": DECODE.but(off=CONTIGUOUS),
        "contiguous-at-huge-offsets": DECODE.but(off=(Condition.STRIDED_CACHE,)),
        "odd-strides": DECODE.but(also=(Condition.ODD_STRIDES,)),
        "reuse": DECODE.but(also=(Condition.REUSE,)),
        "page-numbers-past-16-bits": DECODE.but(first_page=2**16 - 4),
        "queries-at-huge-offsets": DECODE.but(far="queries", off=AS_GIVEN),
        "out-at-huge-offsets": DECODE.but(far="out", off=AS_GIVEN),
    },
)
def test_serving(rig, case):
    """Pages at huge offsets are the default: https://github.com/ROCm/aiter/pull/4427"""
    check(rig, LOGITS, case)


@each_layout
@pytest.mark.parametrize("draw", range(8))
def test_seeded(rig, draw, layout):
    check_drawn(rig, LOGITS, layouts=[layout], long=draw >= 6)


test_any_step_matches_the_oracle = property_test(matches_the_oracle(LOGITS))
