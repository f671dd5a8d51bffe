"""Seeded faults fail the suite's own cases, with the right serving condition named."""

from functools import partial

import pytest
import torch

from infercts.harness.cases.rig import CaseFailure
from suite.attention import test_features as features
from suite.attention import test_long_contexts as long_contexts
from suite.attention import test_numerics as numerics
from suite.attention import test_serving as serving
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.case import CONTIGUOUS
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.sconv.metadata import MetadataCase
from suite.sconv.operations import METADATA, SCONV
from suite.selftest.backends import faulty as faulty_backends

pytestmark = pytest.mark.selftest

NOTHING = "no serving condition"
base = partial(check, scenario=ATTENTION, case=serving.BASE)
mixed = partial(check, scenario=SCONV, case=SCONV.typical)
in_bf16 = {"dtype": "bfloat16", "splits": 1}
CAUGHT_BY = {
    "LosesOneKey": (partial(long_contexts.test_32k_decode, splits=1, pattern="census"), NOTHING),
    "LosesASplit": (partial(long_contexts.test_32k_decode, splits=1, pattern="needles"), NOTHING),
    "WindowTooWide": (partial(features.test_window, window=64), NOTHING),
    "SeesTheNextKey": (partial(features.test_window, window=1000), NOTHING),
    "RoundsScores": (partial(numerics.test_scores_far_from_zero, **in_bf16), NOTHING),
    "NarrowAccumulator": (partial(numerics.test_sum_of_many_like_values, **in_bf16), NOTHING),
    "TruncatesTheOutput": (partial(numerics.test_result_is_rounded_once, **in_bf16), NOTHING),
    "OverflowsInTanh": (partial(numerics.test_saturated_softcap, **in_bf16), NOTHING),
    "SixteenBitPages": (serving.test_page_numbers_past_16_bits, NOTHING),
    "ReadsWholePages": (base, "condition poison;"),
    "AssumesConsecutivePages": (base, "condition shuffled-pages;"),
    "WrapsOffsets": (base, "condition huge-offsets;"),
    "WritesPastEachHead": (base, "conditions strided-io and guards;"),
    "ScribblesOnQ": (base, "condition const-inputs;"),
    "TrustsItsScratch": (base, "condition dirty-scratch;"),
    "OverrunsItsScratch": (base, "condition guards;"),
    "RemembersLengths": (
        partial(serving.test_after_another_step_on_the_same_buffers, requests=((1, 200),)),
        "condition reuse;",
    ),
    "StoresPaddingRows": (mixed, "condition padding;"),
    "InheritsHistory": (mixed, NOTHING),
    "RoundsBeforeTheResidual": (mixed, NOTHING),
    "LeavesPadding": (
        partial(check, scenario=METADATA, case=MetadataCase(lengths=(2,), padding=1)),
        "condition padding;",
    ),
}


@pytest.mark.parametrize("fault", CAUGHT_BY)
def test_fault_is_caught_and_the_right_kernel_is_not(rig_with, fault):
    case, condition = CAUGHT_BY[fault]
    case(rig_with("suite.selftest.backends.right:Right"))
    with pytest.raises(CaseFailure, match=condition):
        case(rig_with(f"suite.selftest.backends.faulty:{fault}"))


@pytest.mark.silicon
@pytest.mark.parametrize(
    ("backend", "symptom"),
    [
        ("faulty:PlansLengthsIntoTheGraph", "out of bounds"),
        ("right:Right", "synchronizing"),
    ],
)
def test_step_that_no_graph_can_replay_is_caught(rig_with, backend, symptom):
    with pytest.raises(CaseFailure, match=rf"(?s){symptom}.*condition graph;"):
        base(rig_with(f"suite.selftest.backends.{backend}", graph=True))


def test_a_flat_tolerance_on_noise_misses_a_lost_split():
    """The reason for needles."""
    draws, lost = Draws(0), torch.arange(32768) // 2048 == 9
    score, v = draws.normal(8, 32768), draws.normal(32768, 128)
    wrong = score.masked_fill(lost, -torch.inf).softmax(-1) @ v
    assert torch.allclose(wrong, score.softmax(-1) @ v, atol=1e-2, rtol=1e-2)


def test_failure_names_the_element_both_values_and_the_bound(rig_with):
    shown = r"out\[\d+, \d+, \d+\] \(request 0, position \d+.*\n  got \S+, expected \S+, bound \S+"
    with pytest.raises(CaseFailure, match=shown):
        features.test_window(rig_with(f"{faulty_backends.__name__}:WindowTooWide"), 64)


@pytest.mark.parametrize("off", [(), CONTIGUOUS], ids=["strided", "contiguous"])
def test_backend_with_its_own_cache_layout_passes(rig_with, off):
    rig = rig_with(f"{faulty_backends.__name__}:OwnLayout")
    check(rig, ATTENTION, AttentionCase(requests=((3, 70),), head_size=(192, 128), off=off))
    assert rig.bound_used > 0


def test_convolution_may_return_its_output(rig_with):
    rig = rig_with(f"{faulty_backends.__name__}:AllocatesItsOutput")
    mixed(rig)
    assert rig.bound_used > 0
