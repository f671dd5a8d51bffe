"""What kernels' own unit tests do: normal noise, contiguous inputs, atol = rtol = 1e-2.

Each feature has a case, and pages are shuffled, as in the better ones. Memory is fresh, and no
access is checked. pytest collects this file only when it is named.
"""

import sys

import pytest
import torch

from infercts.harness.cases.checks import Mismatch
from infercts.protocol import FAMILIES, Condition
from suite.common.operation import check
from suite.families import OPERATIONS, parameter

TOLERANCE = 1e-2
# Quantised experts err by far more than that, so they keep the suite's limit on each row's error.
_JUDGES_BY_NORM = "suite.moe.problem"


@pytest.fixture(autouse=True)
def _flat_tolerance(monkeypatch):
    def assert_close(name, got, want, *_, **__):
        if not torch.allclose(got.double(), want.double(), atol=TOLERANCE, rtol=TOLERANCE):
            raise Mismatch(f"{name} is not close")
        return 0.0

    for name, module in list(sys.modules.items()):
        is_family = name.startswith(tuple(f"suite.{subject}." for subject in FAMILIES))
        if is_family and name != _JUDGES_BY_NORM:
            monkeypatch.setattr(module, "assert_within", assert_close, raising=False)
            monkeypatch.setattr(module, "LAYER_TOLERANCE", TOLERANCE, raising=False)


@pytest.mark.parametrize(
    ("operation", "case"),
    [
        parameter(f"{name}-{number}", operation, case)
        for name, operation in OPERATIONS.items()
        for number, case in enumerate(operation.unit_tests)
    ],
)
def test_usual(rig, operation, case):
    check(rig, operation, case.under(Condition.SHUFFLED_PAGES))
