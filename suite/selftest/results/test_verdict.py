"""Every way to a verdict, on results made by hand, and the results that are stored."""

import pytest

from infercts import Scope
from infercts.results.reading import read_result
from infercts.results.records import Claim, Evidence
from infercts.results.verdict import judged
from suite.naming import named
from suite.selftest.results.made_up import case, result, stack

pytestmark = pytest.mark.selftest


def verdict(*cases, device="sm_90", claims=(("sm90", "sm_90"),), **fields):
    claims = [Claim(target=name, arch=arch) for name, arch in claims]
    return result(*cases, stack=stack(device), claims=claims, **fields).verdict.value


@pytest.mark.parametrize(
    ("outcome", "on_its_card", "elsewhere"),
    [
        ("passed", "conformant", "rehearsal"),
        ("not-applicable", "conformant", "rehearsal"),
        ("out-of-scope", "partial", "rehearsal"),
        ("skipped", "incomplete", "rehearsal"),
        ("deselected", "incomplete", "rehearsal"),
        ("unsupported", "incomplete", "incomplete"),
        ("not-run", "incomplete", "incomplete"),
        ("missing", "incomplete", "incomplete"),
        ("failed", "nonconformant", "nonconformant"),
        ("crashed", "nonconformant", "nonconformant"),
    ],
)
def test_one_case_beside_a_pass(outcome, on_its_card, elsewhere):
    assert verdict(case(), case(outcome)) == on_its_card
    assert verdict(case(), case(outcome), device="sm_120") == elsewhere
    assert verdict(case(), case(outcome), device=None) == elsewhere


@named(
    "fields",
    {
        "condition-off": {"conditions_off": ["poison"]},
        "part-of-the-suite": {"whole_suite": False},
        "interrupted": {"problems": ["the run was interrupted"]},
    },
)
def test_weakened_run_does_not_qualify(fields):
    assert verdict(case(), **fields) == "incomplete"


@pytest.mark.parametrize("device", ["sm_90", None])
@named(
    "cases",
    {
        "none": [],
        "host-only": [case(operation=None, evidence=Evidence.CPU)],
        "compiled-only": [case(evidence=Evidence.COMPILED)],
        "all-out-of-scope": [case("out-of-scope")],
    },
)
def test_no_backend_case_is_incomplete(cases, device):
    assert verdict(*cases, device=device) == "incomplete"


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_worker_on_another_device_does_not_qualify(arch):
    assert verdict(case(), case(arch=arch)) == "incomplete"


def test_declared_scope_is_partial_even_if_no_case_was_left_out():
    assert verdict(case(), scopes={"sconv": Scope(without=("graph",))}) == "partial"


def test_card_with_no_target_is_never_conformant():
    assert verdict(case(targets=["portable"]), claims=[("portable", None)]) == "rehearsal"


def test_worst_claim_stands():
    cases = case(targets=["sm90", "cdna4"]), case("failed", targets=["cdna4"])
    assert verdict(*cases, claims=[("sm90", "sm_90"), ("cdna4", "gfx950")]) == "nonconformant"
    assert verdict(*cases) == "conformant"


def test_stored_results_open_and_keep_their_verdicts(pytestconfig):
    paths = list((pytestconfig.rootpath / "measurements").glob("**/result.json"))
    assert paths
    for stored in map(read_result, paths):
        assert judged(stored) == stored
