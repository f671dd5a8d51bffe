"""Every way to a verdict, on results made by hand, and the results that are stored."""

import json

import pytest

from infercts import Scope
from infercts.results.junit import as_junit
from infercts.results.reading import read_result
from infercts.results.records import Claim, Evidence, Model, Selection
from infercts.results.requirements import unmet_in_run
from infercts.results.text import claim_line
from infercts.results.verdict import exit_status
from infercts.results.verify import verdict_faults
from suite.naming import named
from suite.selftest.results.made_up import case, result, stack, waiver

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
    stored = {
        path: fields
        for path in (pytestconfig.rootpath / "measurements").rglob("*.json")
        if "claims" in (fields := json.loads(path.read_text()))
    }
    assert stored
    for path, fields in stored.items():
        read = read_result(path)
        assert (read.verdict, len(read.cases)) == (fields["verdict"], len(fields["cases"]))
        assert not list(verdict_faults(read))


ATTENTION = {"operation": "paged_attention", "subject": "attention"}
HOST = {"operation": None, "evidence": Evidence.CPU, "arch": None, "host_only": True}


def test_each_subject_has_its_own_verdict_and_host_only_cases_count_apart():
    cases = [case(id="a", **ATTENTION), case("out-of-scope", "b"), case(id="c", **HOST)]
    cases.append(case(id="d", subject="memory", **HOST))
    (claim,) = result(*cases, scopes={"paged_attention": Scope()}).claims
    assert {name: it.verdict for name, it in claim.subjects.items()} == {
        "attention": "conformant",
        "sconv": "incomplete",
        "memory": "conformant",
    }
    said = "sm90: partial, 1 of 2 cases passed (1 on the card); 2 of 2 host-only cases passed"
    assert claim_line(claim) == said


def test_failure_or_narrow_scope_of_one_subject_leaves_the_other_alone():
    for outcome, scope, own in ("failed", Scope(), "nonconformant"), ("passed", NARROW, "partial"):
        scopes = {"paged_attention": Scope(), "sconv": scope}
        (claim,) = result(case(**ATTENTION), case(outcome, "b"), scopes=scopes).claims
        assert [it.verdict for it in claim.subjects.values()] == ["conformant", own]


NARROW = Scope(head_sizes=(7,))
MODEL = [Model(name="m", digest="0", shapes={})]
BOTH = {"paged_attention": NARROW, "sconv": Scope()}


@pytest.mark.parametrize("claims", [None, []], ids=["verdict", "no-verdict"])
@named(
    "asked",
    {
        "subject": (
            case("out-of-scope", "b", **ATTENTION),
            {"selection": Selection(subjects=["attention"])},
            "attention was asked for, but none of its cases reached the backend",
        ),
        "subject-on-the-host": (
            case(id="b", subject="attention", **HOST),
            {"selection": Selection(subjects=["attention"])},
            "attention was asked for",
        ),
        "platform": (
            case("skipped", "b", subject="platform", operation=None),
            {"selection": Selection(subjects=["platform"])},
            "platform was asked for, but none of its cases ran",
        ),
        "required": (case(id="b"), {"required": ["topk"]}, "topk was asked for"),
        "supported": (
            case("out-of-scope", "b", **ATTENTION),
            {"scopes": BOTH},
            "the backend has paged_attention, but",
        ),
        "model": (
            case("out-of-scope", "b", model="m", reason="no heads of 64", **ATTENTION),
            {"models": MODEL},
            "m needs paged_attention, but none of its cases reached the backend (no heads of 64)",
        ),
        "model-needs-an-opt-in": (
            case("not-applicable", "b", model="m", operation="topk", reason="no opt-in"),
            {"models": MODEL},
            "the model m needs topk, but none of its cases reached the backend (no opt-in)",
        ),
        "models-other-operation-deselected": (
            case("deselected", "b", model="m", operation="topk"),
            {"models": MODEL},
            "the model m needs topk, but none of its cases reached the backend",
        ),
        "model-deselected": (
            case("deselected", "b", model="m", operation=None),
            {"models": MODEL},
            "the model m was asked for",
        ),
    },
)
def test_what_was_asked_for_must_have_run(asked, claims):
    other, fields, cause = asked
    fields = fields | ({} if claims is None else {"claims": []})
    judged = result(case(), other, stack=stack(None), **fields)
    assert (judged.verdict, exit_status(judged)) == ("incomplete", 10)
    assert cause in "; ".join(judged.reasons or judged.claims[0].reasons)
    assert b"<failure" in as_junit(judged)


@named(
    "demand",
    {
        "reached": ("partial", {}, None),
        "not-reached": ("conformant", {}, "the verdict is partial"),
        "rehearsal": ("waived", {"stack": stack(None)}, "the verdict is rehearsal"),
        "subject": ("attention", {}, None),
        "operation": ("paged_attention", {}, None),
        "absent": ("sconv", {}, "the backend has no sconv_seq_metadata"),
        "narrowed": ("attention", {"scopes": BOTH}, "the scope of paged_attention is narrowed"),
        "condition-off": ("attention", {"conditions_off": ["poison"]}, "turned off: poison"),
    },
)
def test_require(demand):
    name, fields, cause = demand
    fields = {"scopes": {"paged_attention": Scope(), "sconv": Scope()}, "required": [name]} | fields
    judged = result(case(**ATTENTION), case(id="b"), case("out-of-scope", "c"), **fields)
    assert exit_status(judged) == (10 if cause else 0)
    assert cause is None or cause in unmet_in_run(judged)[name]
    assert (b'classname="required"' in as_junit(judged)) == bool(cause)


def test_required_subject_is_not_whole_with_a_waived_case():
    cases = case(**ATTENTION), case("failed", "b", **ATTENTION)
    fields = {"scopes": {"paged_attention": Scope()}, "waivers": [waiver("b")]}
    assert unmet_in_run(result(*cases, required=["attention"], **fields)) == {
        "attention": "1 failed"
    }
