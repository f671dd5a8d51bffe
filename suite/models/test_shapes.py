"""Cases at the shapes of each --model."""

import pytest

pytestmark = pytest.mark.unpinned


def test_model(rig, check):
    check(rig)
