"""The per-token steps accept what their contracts allow, and other roundings only if declared."""

from types import SimpleNamespace

import pytest
import torch

from infercts import protocol
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.rig import CaseFailure
from reference import latent_cache
from reference.formats import FORMATS
from reference.intervals import rounded
from suite.common.drawing import DTYPES, Draws
from suite.common.operation import check, context_of
from suite.families import OPERATIONS
from suite.naming import named
from suite.perf.test_speed import as_timed
from suite.tokenwise.checks import judge_filter, judge_packed_store
from suite.tokenwise.operations import OPERATIONS as FAMILY

pytestmark = pytest.mark.selftest

EAGER = "suite.selftest.backends.eager"


@pytest.mark.parametrize(
    "name", ["kv_store", "rope", "add_rms_norm", "gated_activation", "gated_add", "top_k_top_p"]
)
def test_other_choices_pass(rig_with, name):
    rig, operation, contract = rig_with(EAGER), OPERATIONS[name], protocol.OPERATIONS[name]
    cases = [operation.with_feature(feature) for feature in contract.features + contract.opt_in]
    if "dtype" in operation.axes:
        cases = [case.but(dtype=dtype) for case in cases for dtype in DTYPES]
    for case in cases:
        if operation.fits(case, context_of(rig, name)):
            check(rig, operation, case)
    assert name in rig.backend.called


@pytest.mark.parametrize(
    ("name", "feature"),
    [("rope", "halves"), ("gated_activation", "gpt-oss-glu"), ("gated_activation", "gelu-tanh")],
)
def test_rounding_that_is_not_declared_fails(rig_with, name, feature):
    operation = OPERATIONS[name]
    with pytest.raises(CaseFailure, match="out of bounds"):
        check(rig_with(f"{EAGER}:Undeclared"), operation, operation.with_feature(feature))


@named("types", {"bf16": ("bf16", torch.bfloat16), "fp16": ("fp16", torch.float16)})
def test_rounding_agrees_with_the_formats_definition(types):
    kind = FORMATS[types[0]]
    x = torch.cat([kind.midpoints()[:-1], Draws(0).normal(999), 1e-7 * Draws(1).normal(999)])
    assert rounded(x, types[1]).equal(kind.nearest(x))


@pytest.mark.parametrize(
    ("amax", "exponent", "is_legal"),
    [
        (448, 0, True),
        (448, 1, False),
        (7 / 2**14, -13, True),
        (7 / 2**14, -12, False),
        (0, 5, True),
    ],
)
def test_packed_scale_may_have_a_floor(amax, exponent, is_legal):
    x, before = torch.zeros(1, 512).bfloat16(), torch.zeros(1, 1, 584, dtype=torch.uint8)
    x[0, 0], got = amax, before.clone()
    fields = latent_cache.fields(got, "v4")
    fields.codes[0, 0, 0] = (
        torch.tensor(amax / 2**exponent).to(torch.float8_e4m3fn).view(torch.uint8)
    )
    fields.scales[0, 0, 0], fields.pad[:] = 127 + exponent, 99
    arguments = "cache", got, before, torch.tensor([0]), x, "v4"
    if is_legal:
        judge_packed_store(*arguments)
    else:
        with pytest.raises(Mismatch):
            judge_packed_store(*arguments)


@pytest.mark.parametrize("kept", ["1000", "0110", "1111"])
def test_filter_that_keeps_the_wrong_logits_fails(kept):
    logits, k = torch.tensor([[3.0, 2, 2, 1]]), torch.tensor([2])

    def keeping(marks):
        return logits.where(torch.tensor([mark == "1" for mark in marks]), -torch.inf)

    for legal in "1100", "1010", "1110":
        judge_filter(keeping(legal), logits, k, None)
    with pytest.raises(Mismatch):
        judge_filter(keeping(kept), logits, k, None)


@named("operation", {operation.name: operation for operation in FAMILY})
def test_timed_step_is_checked(rig_with, operation):
    def idle(*_):
        """It launches nothing."""

    scenario, case = as_timed(operation, list(operation.workloads.values())[-1])
    rig, case = rig_with("torch"), case.but(tokens=2)
    check(rig, scenario, case)
    rig.backend._implementation = SimpleNamespace(**{operation.name: idle})
    with pytest.raises(CaseFailure):
        check(rig, scenario, case)
