"""Puts a backend's sequence metadata on trial."""

import torch

from infercts.harness.checks import assert_identical
from reference.sconv import sequence_metadata
from suite.batching import starts_of
from suite.drawing import ServingCase, outside

_UNTOUCHED = 9  # elements behind the padded count


class MetadataCase(ServingCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]
    padding: int = 0


def check_metadata(rig, case):
    scope = rig.scope("sconv_seq_metadata")
    rig.require_in_scope(outside(scope, [condition.value for condition in case.also]))
    starts, actual = starts_of(case.lengths), sum(case.lengths)
    padded = actual + case.padding
    unwritten = torch.full((padded + _UNTOUCHED,), -1, dtype=torch.int32)
    wants = dict(zip(("seq_idx", "query_start"), sequence_metadata(starts, padded), strict=True))

    def attempt(stage):
        query_start_loc = stage.input("query_start_loc", starts)
        outputs = [stage.input(name, unwritten, writable=True) for name in wants]

        def launch(_):
            arguments = query_start_loc, len(case.lengths), actual, *outputs, padded
            rig.backend.sconv_seq_metadata(*arguments)

        def check(_):
            for name, want in wants.items():
                assert_identical(name, stage.read(name), torch.cat([want, unwritten[padded:]]))

        stage.run(launch, check, earlier={"query_start_loc": starts_of(case.lengths[::-1])})

    rig.trial(case, attempt, case.conditions, large=padded > 10_000)
