"""Cases at the shapes of each --model."""

import pytest

from suite.common.operation import check

pytestmark = pytest.mark.unpinned


def test_model(rig, operation, case):
    check(rig, operation, case)
