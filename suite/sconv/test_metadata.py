"""Each token's request and first row, exactly, with zeros in the padding and nothing beyond."""

from functools import partial

import pytest
import torch

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.harness.cases.steps import PlainStep
from infercts.protocol import Condition, Needs
from suite.common.batching import int32
from suite.common.case import CHECKING
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.naming import named
from suite.sconv.metadata import MetadataCase as Case
from suite.sconv.operations import METADATA

pytestmark = pytest.mark.sconv

RAGGED = (517, 1, 1, 33, 1, 128)


@named(
    "case",
    {
        "1": Case(lengths=(1,)),
        "8x1": Case(lengths=(1,) * 8),
        "8x1-padded": Case(lengths=(1,) * 8, padding=3),
        "4x2": Case(lengths=(2,) * 4),
        "2048": Case(lengths=(2048,)),
        "ragged": Case(lengths=RAGGED),
        "ragged-padded": Case(lengths=RAGGED, padding=5),
        "500x1": Case(lengths=(1,) * 500),
        "no-tokens": Case(lengths=(0,)),
        "padding-only": Case(lengths=(0, 0), padding=4),
        "empty-requests": Case(lengths=(0, 0, 3, 0, 0, 0, 1, 0, 2, 0, 0), padding=2),
        "long-padding": Case(lengths=(3, 2), padding=1100),
        "one-past-a-power-of-two": Case(lengths=(1,) * 1025),
        "odd-strides": Case(lengths=(2, 0, 5), padding=1, also=(Condition.ODD_STRIDES,)),
        "reuse": Case(lengths=(2, 0, 5), padding=1, also=(Condition.REUSE,)),
        "rows-past-16-bits": Case(lengths=(70_000, 1, 0, 61_500, 9), padding=7),
        "requests-past-16-bits": Case(lengths=(1, 0, 2) * 22_000),
    },
)
def test_metadata(rig, case):
    check(rig, METADATA, case)


test_seeded = seeded_test(METADATA, 8)
test_any_batch_matches_the_oracle = property_test(matches_the_oracle(METADATA))


def test_later_starts_are_ignored(rig):
    """An engine passes its whole buffer, whose end is left from a larger batch."""

    def steps(stage):
        def check_outputs(_):
            assert_identical("seq_idx", stage.read("seq_idx"), int32([0, 0, 1, 1, 1]))
            assert_identical("query_start", stage.read("query_start"), int32([0, 0, 2, 2, 2]))

        starts = stage.input("query_start_loc", int32([0, 2, 5, 3, 4, 0, 1]))
        outputs = [stage.output(name, [5], torch.int32) for name in ("seq_idx", "query_start")]
        call = partial(rig.backend.sconv_seq_metadata, starts, 2, 5, *outputs, 5)
        yield PlainStep(call, check_outputs)

    rig.trial(METADATA.name, "2 requests in a buffer for 6", steps, CHECKING | {Condition.POISON})


@named(
    "sizes",
    {"below-actual": (3, 8, 8), "past-seq_idx": (7, 6, 8), "past-query_start": (7, 8, 6)},
)
def test_bad_padded_count_raises_value_error(rig, sizes):
    rig.require(METADATA.name, Needs(["padding"], sizes={"requests": 1}))
    padded, *lengths = sizes

    def steps(stage):
        def call():
            try:
                rig.backend.sconv_seq_metadata(starts, 1, 4, *outputs, padded)
            except ValueError:
                return
            raise Mismatch("no ValueError was raised")

        starts = stage.input("query_start_loc", int32([0, 4]))
        outputs = [
            stage.output(f"output {n}", [size], torch.int32) for n, size in enumerate(lengths)
        ]
        yield PlainStep(call, lambda _: None)

    shown = f"4 tokens padded to {padded}, in buffers of {lengths}"
    rig.trial(METADATA.name, shown, steps, CHECKING)
