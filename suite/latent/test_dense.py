"""Dense latent attention, beyond what the crossings reach."""

import random

import pytest

from infercts.protocol import Condition
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.latent.case import DenseCase as Case
from suite.latent.operations import DENSE
from suite.naming import named

pytestmark = pytest.mark.latent

test_seeded = seeded_test(DENSE, 6)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(DENSE))

SHORT = Case(requests=((1, 300), (1, 70)))


@named(
    "case",
    {
        "needles": Case(requests=((3, 300), (1, 70)), pattern="needles"),
        "noise": SHORT.but(pattern="noise", lse=True),
        "ramp": SHORT.but(pattern="ramp"),
        "ramp-lse": SHORT.but(pattern="ramp", lse=True, splits=1),
        "sunken": Case(requests=((1, 1), (1, 1)), pattern="sunken"),
        "offset": Case(requests=((1, 2500),), pattern="offset", splits=1),
        "mean": Case(requests=((1, 512), (1, 64)), pattern="mean", splits=4),
        "extremes": SHORT.but(pattern="extremes"),
        "extremes-fp8": SHORT.but(pattern="extremes", fp8=True),
        "every-fp8-code": Case(requests=((1, 1),) * 4, pattern="codes", fp8=True),
    },
)
def test_numerics(rig, case):
    check(rig, DENSE, case)


@named(
    "case",
    {
        "window": Case(requests=((3, 300), (1, 70), (5, 40)), heads=5, window=66, units=3),
        "window-needles": Case(requests=((9, 200),), heads=3, window=30, pattern="needles"),
        "softcap": SHORT.but(softcap=5.0, lse=True),
        "sinks": SHORT.but(sinks=True, fp8=True, units=3),
        "odd-strides": Case(requests=((2, 170), (1, 9)), lse=True, also=(Condition.ODD_STRIDES,)),
    },
)
def test_features_together(rig, case):
    check(rig, DENSE, case)


@pytest.mark.parametrize("heads", [4, 12, 32, 40, 48, 96])
@named("new", {"decode": 1, "verify": 2})
def test_heads(rig, heads, new):
    """Kernels pad the heads, or fold tokens into them, and take another path for one split."""
    case = Case(requests=((new, 150), (new, 9)), heads=heads)
    for each in [case] if heads % 32 else [case.but(splits=1), case.but(units=1)]:
        check(rig, DENSE, each)


@pytest.mark.parametrize("page_size", [1, 16, 32, 128, 1024])
def test_every_page_is_read(rig, page_size):
    """One more than 64 pages of 32, with keys that are all counted."""
    check(rig, DENSE, Case(requests=((1, 2049),), page_size=page_size, pattern="census"))


@named(
    "case",
    {
        "past-2^16": Case(requests=((1, 65_601),), pattern="census"),
        "needles": Case(requests=((1, 16_500),), pattern="needles", lse=True),
        "verify-fp8": Case(requests=((2, 8200),), pattern="census", fp8=True),
        "beside-short": Case(requests=((1, 3), (1, 9000), *((1, 100),) * 6), pattern="census"),
        "64-segments": Case(requests=((1, 4200),), pattern="census", splits=64),
        "chunked-prefill": Case(requests=((130, 700),), heads=8),
        "1100-requests": Case(
            requests=tuple((1, 1 + n % 7 * 5) for n in range(1100)), heads=8, page_size=16
        ),
    },
)
def test_large(rig, case):
    check(rig, DENSE, case, large=True)


@pytest.mark.parametrize("draw", range(6))
def test_ragged_batch_under_the_backends_own_split(rig, draw):
    """On a card of few units, a program's work begins and ends anywhere in the batch."""
    without, choose = rig.scope(DENSE.name).without, random.Random(rig.seed).choice
    longest = 1 if "multi-query" in without else choose([1, 3, 6])
    new_tokens = [choose([longest, longest, 1]) for _ in range(choose([2, 3, 5]))]
    case = Case(
        requests=tuple(
            (new, new + choose([0, 63, 64, *range(130, 500, 57)])) for new in new_tokens
        ),
        units=choose([2, 3, 5, 16]),
        off=(Condition.EMPTY_REQUESTS, Condition.PADDING) * (draw % 2),  # both ends are then real
    )
    check(rig, DENSE, case)


@named(
    "case",
    {
        "q": SHORT.but(far="q"),
        "out": SHORT.but(far="out"),
        "out-in-one-pass": SHORT.but(far="out", splits=1),
        "lse": SHORT.but(far="lse", lse=True),
        "contiguous-cache": SHORT.but(off=(Condition.STRIDED_CACHE,)),
        "pages-past-2^16": SHORT.but(first_page=66_000, page_size=16),
    },
)
def test_huge_offsets(rig, case):
    check(rig, DENSE, case)
