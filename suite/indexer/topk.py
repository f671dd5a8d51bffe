"""Top-k on its own: what describes a case, how one is drawn, and its step."""

from typing import Literal

import torch

from infercts.harness.cases.steps import Step
from infercts.protocol import Condition, Needs
from suite.common.batching import (
    int32,
)
from suite.common.case import ServingCase
from suite.common.drawing import Draws, draw_serving
from suite.indexer.case import USUAL_K
from suite.indexer.checks import (
    assert_selection,
    stale_indices,
)
from suite.indexer.scores import PATTERNS

_MOST_INTERPRETED_SCORES = 2**18


class TopkCase(ServingCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    k: int = 512
    width: int | None = None  # by default the longest length
    pattern: str = "noise"
    ends_count: bool = False  # whether the last and first scores of a row are its best
    far: Literal["logits", "out"] = "logits"

    @property
    def is_large(self):
        return sum(max(n, 4096) for n in self.lengths if n) > _MOST_INTERPRETED_SCORES

    @property
    def needs(self):
        uses = {"any-k": self.k not in USUAL_K, "negative-lengths": min(self.lengths) < 0}
        return Needs(self.features(uses), sizes={"k": self.k})


def draw_topk_case(choose, context):
    scope = context.scope
    k = choose(USUAL_K if "any-k" in scope.without else [4, 1, 32, 77, 256, *USUAL_K])
    sizes = [k + 3, 0, 1, k, 3 * k, 1023, 2048, 4097, 8192, 8193, 12_345]
    lengths = tuple(choose(sizes) for _ in range(choose([1, 2, 3, 5])))
    return TopkCase(
        lengths=lengths,
        k=k,
        width=max(*lengths, 1) + choose([0, 1, 64, 5000]),
        pattern=choose(list(PATTERNS)),
        **draw_serving(choose, scope),
    )


def draw_rows(case, seed, context):
    draws, pattern = Draws(seed), PATTERNS[case.pattern]
    rows = [pattern(draws, max(length, 0), case.k).float() for length in case.lengths]
    for number, row in enumerate(rows[::-1] if case.ends_count else ()):
        # Every third row stays as its pattern made it.
        if len(row) > 1 and number % 3 < 2:
            for end in 0, -1:
                row[end] = row.max().nextafter(torch.tensor(torch.inf))
    return case, rows


class TopkStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._backend, (case, rows) = stage, context.backend, problem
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
        self.other_contents = {"lengths": self._lengths.flip(0).clamp(min=0) // 2}

    def launch(self, _):
        self._backend.topk(*self._arguments)

    def check(self, _):
        eligible = torch.arange(self._scores.shape[1]) < self._lengths[:, None]
        picked = self._stage.read("out")
        assert_selection("out", picked, self._scores, eligible, self._locate)

    def _locate(self, row):
        return f"a row of length {int(self._lengths[row])}"
