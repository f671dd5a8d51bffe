"""Cases at the shapes of each --model."""

import pytest

from suite.common.operation import check
from suite.models.chain.running import check_chain

pytestmark = pytest.mark.unpinned


def test_model(rig, operation, case):
    check(rig, operation, case)


def test_chain(rig, model):
    check_chain(rig, model)
