"""The merge of two attention results, beyond what the crossings reach."""

import pytest

from infercts.protocol import Condition
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.latent.merge import DTYPES
from suite.latent.merge import MergeCase as Case
from suite.latent.operations import MERGE

pytestmark = pytest.mark.latent

test_seeded = seeded_test(MERGE, 3)
test_any_merge_matches_the_oracle = property_test(matches_the_oracle(MERGE))


@pytest.mark.parametrize("also", [(), (Condition.ODD_STRIDES,)], ids=["strided", "odd-strides"])
def test_features_together(rig, also):
    check(rig, MERGE, Case(tokens=17, head_size=72, lse=True, in_place=True, empty=True, also=also))


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_range_of_the_type(rig, dtype):
    check(rig, MERGE, Case(tokens=17, dtype=dtype, pattern="extremes"))


@pytest.mark.parametrize("far", ["a", "b", "a_lse", "lse"])
def test_huge_offsets(rig, far):
    check(rig, MERGE, Case(tokens=17, far=far, lse=far == "lse"))


def test_more_than_2_to_the_16_tokens(rig):
    check(rig, MERGE, Case(tokens=66_000, heads=1, head_size=8))
