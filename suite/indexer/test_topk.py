"""Exact top-k with a length for each row."""

import random
from functools import cache, partial
from typing import Literal

import pytest
import torch

from infercts.harness.cases.explore import explore
from infercts.protocol import Condition
from suite.batching import int32
from suite.drawing import PLAIN, Draws, ServingCase, draw_serving, outside
from suite.indexer.case import USUAL_K
from suite.indexer.checks import assert_selection, stale_indices
from suite.indexer.scores import PATTERNS
from suite.naming import named

pytestmark = pytest.mark.indexer


_MOST_INTERPRETED_SCORES = 2**18


class Case(ServingCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    k: int = 512
    width: int | None = None  # by default the longest length
    pattern: str = "noise"
    far: Literal["logits", "out"] = "logits"


class TopkStep:
    def __init__(self, stage, case, rows, backend):
        self._stage, self._case, self._backend = stage, case, backend
        idle = [0, 0] * (Condition.PADDING in stage)
        self._lengths = int32([*idle[:1], *case.lengths, *idle[1:]])
        rows = [torch.zeros(0)] * len(idle[:1]) + rows
        self._scores = stage.blank(
            (len(self._lengths), case.width or max(case.lengths)), torch.float32
        )
        # A kernel may pass over NaN, and would pass over zeros.
        self._scores[:: 2 if Condition.POISON in stage else 1] = torch.inf
        for scores, row in zip(self._scores, rows, strict=False):
            scores[: len(row)] = row
        far = len(self._lengths) <= 64 and case.far
        self._arguments = (
            stage.input("logits", self._scores, far == "logits"),
            stage.input("lengths", self._lengths),
            stale_indices(stage, "out", len(self._lengths), case.k, far == "out"),
        )
        self.earlier = {"lengths": self._lengths.flip(0).clamp(min=0) // 2}

    def launch(self, _):
        self._backend.topk(*self._arguments)

    def check(self, _):
        eligible = torch.arange(self._scores.shape[1]) < self._lengths[:, None]
        picked = self._stage.read("out")
        assert_selection("out", picked, self._scores, eligible, self._locate)

    def _locate(self, row):
        return f"a row of length {int(self._lengths[row])}"


def draw_rows(case, seed):
    draws, pattern = Draws(seed), PATTERNS[case.pattern]
    return [pattern(draws, max(length, 0), case.k).float() for length in case.lengths]


def check(rig, case, smaller=None):
    scope = rig.scope("topk")
    features = [condition.value for condition in case.also] + ["any-k"] * (case.k not in USUAL_K)
    rig.require_in_scope(outside(scope, features + ["negative-lengths"] * (min(case.lengths) < 0)))
    rows = cache(lambda: draw_rows(case, rig.seed + case.seed))

    def attempt(stage):
        step = TopkStep(stage, case, rows(), rig.backend)
        return stage.run(step.launch, step.check, earlier=step.earlier)

    large = sum(max(length, 4096) for length in case.lengths if length) > _MOST_INTERPRETED_SCORES
    instead = smaller and partial(check, rig, smaller)
    rig.trial(case, attempt, case.conditions, large=large, smaller=instead)


@pytest.mark.parametrize(
    ("rows", "width", "k"), [(8, 4096, 512), (128, 4096, 512), (8, 16384, 2048)]
)
def test_random_lengths(rig, rows, width, k):
    draw = random.Random(rig.seed).randint
    case = Case(lengths=(k // 2, *(draw(1, width) for _ in range(rows - 1))), width=width, k=k)
    check(rig, case, smaller=case.but(lengths=case.lengths[:16]))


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
    check(rig, shape.but(pattern=pattern))


@pytest.mark.parametrize("pattern", ["one-bin", "mostly-zero", "last-bits", "edges"])
@pytest.mark.parametrize(("rows", "k"), [(33, 2048), (130, 2048), (67, 512), (66, 100)])
def test_many_long_rows(rig, rows, k, pattern):
    """Kernels choose their algorithm by the count of rows."""
    case = Case(lengths=tuple(range(16385, 16385 + rows)), k=k, pattern=pattern)
    check(rig, case, smaller=case.but(lengths=(*[0] * (rows - 3), 4097, *case.lengths[-2:])))


@pytest.mark.parametrize("k", [1, 2, 31, 100, 512, 1024, 2047, 2048])
def test_lengths_around_k(rig, k):
    check(rig, Case(lengths=(0, 1, k - 1, k, k + 1, 2 * k, 2 * k + 1), k=k, pattern="negative"))


@pytest.mark.parametrize("k", [512, 2048])
def test_lengths_at_powers_of_two(rig, k):
    """Kernels choose a row's algorithm by its length."""
    lengths = tuple(2**power + more for power in range(10, 15) for more in (0, 1))
    check(rig, Case(lengths=lengths, width=20_000, k=k))


def test_k_beyond_the_width(rig):
    check(rig, Case(lengths=(100, 3, 0)))


def test_only_empty_rows(rig):
    check(rig, Case(lengths=(0, 0, 0), width=16384))


def test_negative_length_is_an_empty_row(rig):
    """https://github.com/vllm-project/vllm/issues/51593"""
    check(rig, Case(lengths=(900, 901, -1, 0), width=16384))


@pytest.mark.parametrize("pattern", ["edges", "one-bin", "comb", "few-values"])
@pytest.mark.parametrize(("longest", "k"), [(131_073, 512), (409_601, 2048), (2**20 + 3, 512)])
def test_very_long_row_beside_short_ones(rig, longest, k, pattern):
    """https://github.com/vllm-project/vllm/pull/54110"""
    check(rig, Case(lengths=(5, longest, k + 1, 70_000), k=k, pattern=pattern))


def test_short_rows_in_a_wide_buffer(rig):
    check(rig, Case(lengths=(513, 4097, 12), width=2**18))


def test_thousands_of_rows(rig):
    lengths = tuple(500 + row % 200 for row in range(2100))
    check(rig, Case(lengths=lengths, off=(Condition.HUGE_OFFSETS,)))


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
    check(rig, Case(lengths=(600, 9000, 300, 1000), **changes))


@named("rows", {"few-rows": 4, "many-rows": 66})
@named("length", {"short": 201, "long": 16385})
def test_odd_strides_of_each_algorithm(rig, length, rows):
    """Kernels choose one by the count of rows and their length, and each has its own loads."""
    lengths = tuple(range(length, length + rows))
    case = Case(lengths=lengths, k=100, pattern="edges", also=(Condition.ODD_STRIDES,))
    check(rig, case, smaller=case.but(lengths=(*[0] * (rows - 4), *lengths[-4:])))


def draw_case(choose, scope):
    k = choose(USUAL_K if "any-k" in scope.without else [4, 1, 32, 77, 256, *USUAL_K])
    sizes = [k + 3, 0, 1, k, 3 * k, 1023, 2048, 4097, 8192, 8193, 12_345]
    lengths = tuple(choose(sizes) for _ in range(choose([1, 2, 3, 5])))
    return Case(
        lengths=lengths,
        k=k,
        width=max(*lengths, 1) + choose([0, 1, 64, 5000]),
        pattern=choose(list(PATTERNS)),
        **draw_serving(choose, scope),
    )


@pytest.mark.parametrize("draw", range(12))
def test_seeded(rig, draw):
    check(rig, draw_case(random.Random(rig.seed).choice, rig.scope("topk")))


def test_any_rows_give_their_k_best(rig):
    explore(rig, Case, partial(draw_case, scope=rig.scope("topk")), partial(check, rig))
