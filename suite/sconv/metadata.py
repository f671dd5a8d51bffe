"""Puts a backend's sequence metadata on trial."""

import torch

from infercts.harness.cases.checks import assert_identical
from infercts.protocol import Condition
from reference.sconv import sequence_metadata
from suite.batching import starts_of
from suite.drawing import ServingCase, outside

_OUTPUTS = "seq_idx", "query_start"
_UNTOUCHED = 9  # elements behind the padded count


class MetadataCase(ServingCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    padding: int = 0


def check_metadata(rig, case):
    scope = rig.scope("sconv_seq_metadata")
    about = ["padding"] * bool(case.padding) + ["empty-requests"] * (0 in case.lengths)
    rig.require_in_scope(outside(scope, about + [condition.value for condition in case.also]))

    def attempt(stage):
        lengths = [n for n in case.lengths if n or Condition.EMPTY_REQUESTS in stage] or [0]
        starts, actual = starts_of(lengths), sum(lengths)
        padded = actual + case.padding * (Condition.PADDING in stage)
        unwritten = torch.full((padded + _UNTOUCHED,), -1, dtype=torch.int32)
        wants = dict(zip(_OUTPUTS, sequence_metadata(starts, padded), strict=True))
        query_start_loc = stage.input("query_start_loc", starts)
        outputs = [stage.input(name, unwritten, writable=True) for name in wants]

        def launch(_):
            arguments = query_start_loc, len(lengths), actual, *outputs, padded
            rig.backend.sconv_seq_metadata(*arguments)

        def check(_):
            for name, want in wants.items():
                assert_identical(name, stage.read(name), torch.cat([want, unwritten[padded:]]))

        stage.run(launch, check, earlier={"query_start_loc": starts_of(lengths[::-1])})

    rig.trial(case, attempt, case.conditions, large=sum(case.lengths) > 10_000)
