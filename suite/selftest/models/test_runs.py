"""--model: what the cases made from a model catch, and what a run says of it."""

import fnmatch

import pytest

from infercts.harness.cases.rig import CaseFailure
from infercts.models.describe import describe
from infercts.provenance import KIT
from suite.attention.operations import ATTENTION
from suite.common.operation import check, context_of
from suite.families import OPERATIONS
from suite.naming import named
from suite.selftest.models.configs import SMALL

pytestmark = pytest.mark.selftest


def test_cases_catch_a_fault_at_the_models_own_window(rig_with, model):
    read = model({"hidden_size": 1024, "sliding_window": 100}, tp=8, max_len="500")
    cases = dict(ATTENTION.of_model(read))
    rig = rig_with("suite.selftest.backends.faulty:WindowTooWide")
    check(rig, ATTENTION, cases["full-verify"])
    with pytest.raises(CaseFailure, match=r"\(4, 131\).*heads=\(4, 1\).*window=100"):
        check(rig, ATTENTION, cases["window-verify"])


@named("fields", SMALL)
def test_cases_have_their_own_names_and_the_engines_pages(rig_with, model, fields):
    read, rig = model(fields, page_size=128), rig_with("torch")
    cases = [(op, *it) for op in OPERATIONS.values() for it in op.of_model(read)]
    assert len({name for _, name, _ in cases}) == len(cases)
    sizes = {case.settled(context_of(rig, op.name)).needs.page_size for op, _, case in cases}
    assert sizes == {None, 128}


@named("fields", SMALL)
def test_every_operation_that_is_shown_has_cases(model, fields):
    read = model(fields)
    shown = [names for layer in read.layers for _, names, _ in describe(layer, read)]
    patterns = {pattern for names in shown for pattern in names.split(", ")}
    tested = [name for name, operation in OPERATIONS.items() if any(operation.of_model(read))]
    assert not [pattern for pattern in patterns if not fnmatch.filter(tested, pattern)]


def test_qualify_adds_the_cases_and_lists_the_needs(qualify, config):
    path = config(hidden_size=512, intermediate_size=512, head_dim=64, clip_qkv=8)
    options = f"--model={path}", "--tp=8", "--max-len=64", "--page-size=32"
    finished, result = qualify(*options, "--backend=torch", "--", KIT / "suite/models", "-n", "0")
    name = "my-model-tp8-len64-page32"
    assert {case["outcome"] for case in result["cases"]} == {"passed"}
    assert all(f"[{name}-" in case["id"] for case in result["cases"])
    need = f'{name}: the unknown field "clip_qkv": 8'
    assert need in result["not_tested"]
    assert f"Needed, but not tested:\n  {need}" in finished.stdout
