"""Each token's request and first row, exactly, with zeros in the padding and nothing beyond."""

import random
from functools import partial

import pytest
import torch

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.harness.cases.explore import explore
from infercts.protocol import Condition
from suite.batching import int32
from suite.drawing import draw_serving, outside
from suite.naming import named
from suite.sconv.metadata import MetadataCase as Case
from suite.sconv.metadata import check_metadata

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
    check_metadata(rig, case)


def draw_case(choose, scope):
    lengths = choose([(1, 0, 2), (1, 0, 0, 3, 17), (1, 2, 127, 128, 129, 0)])
    lengths = [n for n in lengths if n or "empty-requests" not in scope.without]
    return Case(
        lengths=tuple(choose(lengths) for _ in range(choose([1, 2, 3, 4, 5, 8, 9, 17, 33]))),
        padding=0 if "padding" in scope.without else choose([0, 1, 5, 130]),
        also=draw_serving(choose, scope)["also"],
    )


@pytest.mark.parametrize("draw", range(8))
def test_seeded(rig, draw):
    check_metadata(rig, draw_case(random.Random(rig.seed).choice, rig.scope("sconv_seq_metadata")))


def test_any_batch_matches_the_oracle(rig):
    draw = partial(draw_case, scope=rig.scope("sconv_seq_metadata"))
    explore(rig, Case, draw, partial(check_metadata, rig))


def test_later_starts_are_ignored(rig):
    """An engine passes its whole buffer, whose end is left from a larger batch."""
    rig.scope("sconv_seq_metadata")

    def attempt(stage):
        starts = stage.input("query_start_loc", int32([0, 2, 5, 3, 4, 0, 1]))
        outputs = [stage.output(name, [5], torch.int32) for name in ("seq_idx", "query_start")]
        rig.backend.sconv_seq_metadata(starts, 2, 5, *outputs, 5)
        assert_identical("seq_idx", stage.read("seq_idx"), int32([0, 0, 1, 1, 1]))
        assert_identical("query_start", stage.read("query_start"), int32([0, 0, 2, 2, 2]))

    rig.trial("2 requests in a buffer for 6", attempt, frozenset({Condition.POISON}))


@named(
    "sizes",
    {"below-actual": (3, 8, 8), "past-seq_idx": (7, 6, 8), "past-query_start": (7, 8, 6)},
)
def test_bad_padded_count_raises_value_error(rig, sizes):
    rig.require_in_scope(outside(rig.scope("sconv_seq_metadata"), ["padding"]))
    padded, *lengths = sizes

    def attempt(stage):
        starts = stage.input("query_start_loc", int32([0, 4]))
        outputs = [stage.output(f"output {n}", [n], torch.int32) for n in lengths]
        try:
            rig.backend.sconv_seq_metadata(starts, 1, 4, *outputs, padded)
        except ValueError:
            return
        raise Mismatch("no ValueError was raised")

    rig.trial(f"4 tokens padded to {padded}, in buffers of {lengths}", attempt, frozenset())
