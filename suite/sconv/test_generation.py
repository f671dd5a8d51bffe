"""A request's outputs do not depend on how its tokens are cut into steps."""

import random

import pytest

from infercts.harness.cases.explore import Property
from suite.common.operation import check
from suite.common.properties import property_test
from suite.sconv.generation import GENERATION, Generation, draw_generation

pytestmark = pytest.mark.sconv


@pytest.mark.parametrize("draw", range(4))
def test_seeded(rig, draw):
    check(rig, GENERATION, draw_generation(random.Random(rig.seed).choice))


test_result_does_not_depend_on_how_steps_cut_a_request = property_test(
    Property(
        Generation,
        lambda _, choose: draw_generation(choose),
        lambda rig, case: check(rig, GENERATION, case),
    )
)
