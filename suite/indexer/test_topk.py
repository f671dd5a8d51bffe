"""Exact top-k with a length for each row."""

import random

import pytest

from infercts.protocol import Condition
from suite.common.case import PLAIN
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.indexer.operations import TOPK
from suite.indexer.scores import PATTERNS
from suite.indexer.topk import TopkCase as Case
from suite.naming import named

pytestmark = pytest.mark.indexer


@pytest.mark.parametrize(
    ("rows", "width", "k"), [(8, 4096, 512), (128, 4096, 512), (8, 16384, 2048)]
)
def test_random_lengths(rig, rows, width, k):
    draw = random.Random(rig.seed).randint
    case = Case(lengths=(k // 2, *(draw(1, width) for _ in range(rows - 1))), width=width, k=k)
    check(rig, TOPK, case, smaller=case.but(lengths=case.lengths[:16]))


@named(
    "shape",
    {
        "short": Case(lengths=(300, 97, 64, 33, 250, 301), k=32),
        "medium": Case(lengths=(4096, 3001, 700, 2048)),
        "long": Case(lengths=(16385, 8320, 33_000, 20_000), k=2048),
    },
)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern(rig, pattern, shape):
    check(rig, TOPK, shape.but(pattern=pattern))


@pytest.mark.parametrize("pattern", ["one-bin", "mostly-zero", "last-bits", "edges"])
@pytest.mark.parametrize(("rows", "k"), [(33, 2048), (130, 2048), (67, 512), (66, 100)])
def test_many_long_rows(rig, rows, k, pattern):
    """Kernels choose their algorithm by the count of rows."""
    case = Case(lengths=tuple(range(16385, 16385 + rows)), k=k, pattern=pattern)
    check(rig, TOPK, case, smaller=case.but(lengths=(*[0] * (rows - 3), 4097, *case.lengths[-2:])))


@pytest.mark.parametrize("k", [1, 2, 31, 100, 512, 1024, 2047, 2048])
def test_lengths_around_k(rig, k):
    check(
        rig, TOPK, Case(lengths=(0, 1, k - 1, k, k + 1, 2 * k, 2 * k + 1), k=k, pattern="negative")
    )


@pytest.mark.parametrize("k", [512, 2048])
def test_lengths_at_powers_of_two(rig, k):
    """Kernels choose a row's algorithm by its length."""
    lengths = tuple(2**power + more for power in range(10, 15) for more in (0, 1))
    check(rig, TOPK, Case(lengths=lengths, width=20_000, k=k))


def test_k_beyond_the_width(rig):
    check(rig, TOPK, Case(lengths=(100, 3, 0)))


def test_only_empty_rows(rig):
    check(rig, TOPK, Case(lengths=(0, 0, 0), width=16384))


def test_negative_length_is_an_empty_row(rig):
    """https://github.com/vllm-project/vllm/issues/51593"""
    check(rig, TOPK, Case(lengths=(900, 901, -1, 0), width=16384))


@pytest.mark.parametrize("pattern", ["edges", "one-bin", "comb", "few-values"])
@pytest.mark.parametrize(("longest", "k"), [(131_073, 512), (409_601, 2048), (2**20 + 3, 512)])
def test_very_long_row_beside_short_ones(rig, longest, k, pattern):
    """https://github.com/vllm-project/vllm/pull/54110"""
    check(rig, TOPK, Case(lengths=(5, longest, k + 1, 70_000), k=k, pattern=pattern))


def test_short_rows_in_a_wide_buffer(rig):
    check(rig, TOPK, Case(lengths=(513, 4097, 12), width=2**18))


def test_thousands_of_rows(rig):
    lengths = tuple(500 + row % 200 for row in range(2100))
    check(rig, TOPK, Case(lengths=lengths, off=(Condition.HUGE_OFFSETS,)))


@named(
    "changes",
    {
        "plain": {"off": PLAIN},
        "odd-strides": {"also": (Condition.ODD_STRIDES,)},
        "reuse": {"also": (Condition.REUSE,)},
        "logits-at-huge-offsets": {"off": (Condition.PADDING,)},
        "out-at-huge-offsets": {"far": "out", "off": (Condition.PADDING,)},
    },
)
def test_serving(rig, changes):
    check(rig, TOPK, Case(lengths=(600, 9000, 300, 1000), **changes))


@named("rows", {"few-rows": 4, "many-rows": 66})
@named("length", {"short": 201, "long": 16385})
def test_odd_strides_of_each_algorithm(rig, length, rows):
    """Kernels choose one by the count of rows and their length, and each has its own loads."""
    lengths = tuple(range(length, length + rows))
    case = Case(lengths=lengths, k=100, pattern="edges", also=(Condition.ODD_STRIDES,))
    check(rig, TOPK, case, smaller=case.but(lengths=(*[0] * (rows - 4), *lengths[-4:])))


test_seeded = seeded_test(TOPK, 12)
test_any_rows_give_their_k_best = property_test(matches_the_oracle(TOPK))
