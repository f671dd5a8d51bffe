"""The sequence metadata: what describes a case, how one is drawn, and its step."""

import torch

from infercts.harness.cases.checks import assert_identical
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition, Needs
from reference.sconv import sequence_metadata
from suite.common.batching import (
    starts_of,
)
from suite.common.case import ServingCase
from suite.common.drawing import draw_serving

_OUTPUTS = "seq_idx", "query_start"
_UNTOUCHED = 9  # elements behind the padded count


class MetadataCase(ServingCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    padding: int = 0

    @property
    def is_large(self):
        return sum(self.lengths) > 10_000

    @property
    def needs(self):
        features = self.features({"padding": self.padding, "empty-requests": 0 in self.lengths})
        return Needs(features, sizes={"requests": len(self.lengths)})


def draw_metadata_case(choose, context):
    without = context.scope.without
    lengths = choose([(1, 0, 2), (1, 0, 0, 3, 17), (1, 2, 127, 128, 129, 0)])
    lengths = [n for n in lengths if n or "empty-requests" not in without]
    return MetadataCase(
        lengths=tuple(choose(lengths) for _ in range(choose([1, 2, 3, 4, 5, 8, 9, 17, 33]))),
        padding=0 if "padding" in without else choose([0, 1, 5, 130]),
        also=draw_serving(choose, context.scope)["also"],
    )


class MetadataStep(Step):
    def __init__(self, stage, case, context):
        self._stage, self._backend = stage, context.backend
        lengths = [n for n in case.lengths if n or Condition.EMPTY_REQUESTS in stage] or [0]
        starts, actual = starts_of(lengths), sum(lengths)
        padded = actual + case.padding * (Condition.PADDING in stage)
        unwritten = torch.full((padded + _UNTOUCHED,), -1, dtype=torch.int32)
        self._wants = [
            torch.cat([x, unwritten[padded:]]) for x in sequence_metadata(starts, padded)
        ]
        query_start_loc = stage.input("query_start_loc", starts)
        outputs = [stage.input(name, unwritten, writable=True) for name in _OUTPUTS]
        self._arguments = query_start_loc, len(lengths), actual, *outputs, padded
        self.other_contents = {"query_start_loc": starts_of(lengths[::-1])}

    def launch(self, _):
        self._backend.sconv_seq_metadata(*self._arguments)

    def check(self, _):
        for name, want in zip(_OUTPUTS, self._wants, strict=True):
            assert_identical(name, self._stage.read(name), want)
