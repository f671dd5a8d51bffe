"""Sparse attention, beyond what the crossings reach."""

import pytest

from infercts.protocol import Condition
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.latent.case import FORMATS
from suite.latent.case import SparseCase as Case
from suite.latent.operations import SPARSE
from suite.naming import named

pytestmark = pytest.mark.latent

test_seeded = seeded_test(SPARSE, 6)
test_any_step_matches_the_oracle = property_test(matches_the_oracle(SPARSE))

SHORT = Case(lengths=(100, 40), units=20)
each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
@named(
    "case",
    {
        "needles": Case(lengths=(130, 65, 0), second=(0, 70, 33), pattern="needles", splits=2),
        "every-code": Case(lengths=(1,) * 6, pattern="codes"),
        "extremes": SHORT.but(pattern="extremes"),
        "contiguous-past-4-GiB": SHORT.but(off=(Condition.STRIDED_CACHE,)),
        "top-2048": Case(lengths=(2048,), pattern="census"),
    },
)
def test_format(rig, format, case):
    check(rig, SPARSE, case.but(format=format))


@named(
    "case",
    {
        "noise": SHORT.but(pattern="noise", lse=True),
        "ramp": SHORT.but(pattern="ramp", lse=True, holes="leading"),
        "ramp-sinks": SHORT.but(pattern="ramp", sinks=True),
        "sunken": Case(lengths=(1, 1), pattern="sunken"),
        "sunken-beside-holes": Case(lengths=(4, 3), pattern="sunken", holes="trailing"),
        "offset": Case(lengths=(2048,), pattern="offset", splits=1),
        "mean": Case(lengths=(512, 64), pattern="mean", splits=4),
    },
)
def test_numerics(rig, case):
    check(rig, SPARSE, case)


TWO_SOURCES = Case(lengths=(70, 9), second=(5, 40), splits=2)


@named(
    "case",
    {
        "any-scales": TWO_SOURCES.but(format="v32", any_scales=True, holes="scattered", lse=True),
        "fp8": TWO_SOURCES.but(format="plain", fp8=True, sinks=True),
        "odd-strides": TWO_SOURCES.but(format="plain", sinks=True, also=(Condition.ODD_STRIDES,)),
    },
)
def test_features_together(rig, case):
    check(rig, SPARSE, case)


@named("result", {"out": {}, "lse": {"lse": True}, "sinks": {"sinks": True}})
@named(
    "case",
    {
        "no-row-has-a-key": Case(lengths=(0, 0)),
        "only-holes": Case(lengths=(2, 130, 1), holes="trailing", splits=3),
        "either-source-empty": Case(lengths=(0, 70, 0, 1), second=(70, 0, 0, 1), splits=2),
    },
)
def test_empty_lists(rig, case, result):
    check(rig, SPARSE, case.but(**result))


@named(
    "case",
    {
        # Kernels hand more than 64 rows to their prefill path.
        "65-rows": Case(lengths=(100, 3, 64), second=(9, 65, 0), tokens=65, sinks=True),
        "2100-rows": Case(lengths=(3, 20, 9), tokens=2100, heads=8),
        "window-and-top-1024": Case(lengths=(128, 90), second=(1024, 1023), heads=128, sinks=True),
        "8200-keys": Case(lengths=(128,), second=(8200,), second_page_size=2, pattern="census"),
        "short-in-top-2048": Case(lengths=(2048,) * 2, holes="trailing", tokens=9, heads=64),
    },
)
def test_large(rig, case):
    check(rig, SPARSE, case, large=True)


@named(
    "case",
    {
        **{f"{heads}-heads": SHORT.but(heads=heads, sinks=True) for heads in (4, 12, 32, 48, 96)},
        **{f"k-{k}": Case(lengths=(k, k - 1), k=k) for k in (1, 33, 100)},
        "wide-lists": Case(lengths=(70, 5), k=2048),
        "pages-of-1": SHORT.but(page_size=1),
        "second-pages-of-2": SHORT.but(second=(33, 70), second_page_size=2),
        "second-pages-of-256": SHORT.but(second=(33, 70), second_page_size=256),
        "sources-alike": Case(lengths=(64, 30), second=(64, 50), page_size=64, second_page_size=64),
    },
)
def test_size(rig, case):
    check(rig, SPARSE, case)


@named(
    "case",
    {
        "q": SHORT.but(far="q"),
        "out": SHORT.but(far="out"),
        "lse": SHORT.but(far="lse", lse=True, splits=1),
        "second-cache": SHORT.but(second=(33, 70), far="second cache"),
        "pages-past-2^16": SHORT.but(first_page=66_000, page_size=32),
    },
)
def test_huge_offsets(rig, case):
    check(rig, SPARSE, case)
