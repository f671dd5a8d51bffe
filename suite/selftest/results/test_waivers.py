"""A waiver excuses what it names, where and for as long as it says, and nothing else."""

from datetime import timedelta
from xml.etree import ElementTree

import pytest

from infercts.errors import InputError
from infercts.results.junit import as_junit
from infercts.results.records import Claim, FailureKind, Selection, WaiverStatus
from infercts.results.verdict import exit_status
from infercts.results.waivers import describe, read_waivers
from suite.naming import named
from suite.selftest.results.made_up import TODAY, case, result, stack, waiver

pytestmark = pytest.mark.selftest

FAILING = "x.py::test[1-a]"
FILE = f"""format: 1
waivers:
  - cases: {FAILING}
    target: sm90
    stack: {{torch: 2.10}}
    reason: why
    link: https://example.com/1
    expires: 2030-06-15
"""


def judge(*waivers, outcome="failed", **fields):
    return result(case(), case(outcome, FAILING), waivers=list(waivers), **fields)


@named(
    "fields",
    {
        "exact": {"cases": FAILING},
        "star": {"cases": ["x.py::*[*-a]"]},
        "own-target": {"cases": FAILING, "target": ["cdna4", "sm90"]},
        "own-stack": {"cases": FAILING, "stack": {"torch": "2.10.*", "device": "card"}},
    },
)
@pytest.mark.parametrize("outcome", ["failed", "crashed", "unsupported"])
def test_waived_case_keeps_its_outcome_and_is_counted(fields, outcome):
    judged = judge(waiver(**fields, outcomes=list(FailureKind)), outcome=outcome)
    assert (judged.verdict, judged.cases[1].outcome) == ("waived", outcome)
    assert (judged.claims[0].passed, judged.claims[0].waived) == (1, 1)
    assert (exit_status(judged), judged.claims[0].subjects["sconv"].verdict) == (0, "waived")
    suite = ElementTree.fromstring(as_junit(judged)).find("testsuite")
    # The case, the verdict and the subject's verdict.
    assert [suite.get(total) for total in ("failures", "errors", "skipped")] == ["0", "0", "3"]


@pytest.mark.parametrize("listed", [None, *FailureKind])
@pytest.mark.parametrize("kind", FailureKind)
def test_waiver_excuses_only_the_kinds_of_failure_that_it_lists(kind, listed):
    outcome = {"crash": "crashed", "unsupported": "unsupported"}.get(kind, "failed")
    use = waiver(FAILING, **({"outcomes": [listed]} if listed else {}))
    judged = result(case(), case(outcome, FAILING, failure=kind), waivers=[use])
    is_excused = kind is (listed or FailureKind.WRONG_RESULT)
    assert (judged.verdict == "waived", judged.is_green) == (is_excused, is_excused)
    assert (judged.waivers[0].status is WaiverStatus.OTHER_FAILURE) != is_excused


@pytest.mark.parametrize("claims", [None, []], ids=["verdict", "no-verdict"])
@named(
    "others",
    {
        "none": ([], "2 of the 3"),
        "other-operation": ([case(id=n, operation="topk") for n in "xyz"], "2 of the 3"),
        "out-of-scope": ([case("out-of-scope", n) for n in "xyz"], "2 of the 3"),
        "exactly-half": ([case(id="x")], None),
    },
)
def test_no_waiver_rescues_an_operation_that_mostly_fails(others, claims):
    cases, refusal = [case(), case("failed", "b"), case("failed", "c"), *others[0]], others[1]
    fields = {} if claims is None else {"claims": [], "selection": Selection(targets=["sm90"])}
    judged = result(*cases, waivers=[waiver("*")], **fields)
    assert exit_status(judged) == (1 if refusal else 0)
    reasons = judged.reasons or judged.claims[0].reasons if refusal else []
    assert reasons == [f"waivers cover {refusal} cases of sconv, which is over half"] * bool(
        refusal
    )


def test_narrowed_run_counts_the_cases_that_it_left_out():
    ran = case(id="x.py::a"), case("failed", "x.py::b"), case("failed", "x.py::c")
    left_out = [case("deselected", f"x.py::{n}", operation=None) for n in "de"]
    assert result(*ran, *left_out, stack=stack(None), waivers=[waiver("*")]).verdict == "rehearsal"


def test_no_waiver_rescues_a_card_that_fails_most_platform_cases():
    probes = [case("failed", n, operation=None, subject="platform") for n in "xy"]
    assert result(case(), *probes, waivers=[waiver("*")]).verdict == "nonconformant"


@named(
    "fields_and_status",
    {
        "brackets-are-text": ({"cases": "x.py::test[[0-9]-a]"}, WaiverStatus.UNMATCHED),
        "prefix": ({"cases": "x.py"}, WaiverStatus.UNMATCHED),
        "passes": ({"cases": "a"}, WaiverStatus.UNNEEDED),
        "other-target": ({"cases": "*", "target": "cdna4"}, WaiverStatus.ELSEWHERE),
        "other-torch": ({"cases": "*", "stack": {"torch": "2.1"}}, WaiverStatus.ELSEWHERE),
        "no-version": ({"cases": "*", "stack": {"backend_version": "*"}}, WaiverStatus.ELSEWHERE),
        "expired": ({"cases": "*", "expires": TODAY - timedelta(1)}, WaiverStatus.EXPIRED),
    },
)
def test_waiver_that_excuses_nothing_is_reported(fields_and_status):
    fields, status = fields_and_status
    judged = judge(waiver(**fields))
    assert (judged.verdict, judged.waivers[0].status) == ("nonconformant", status)


def test_expired_waiver_fails_even_where_all_passes():
    judged = judge(waiver(expires=TODAY - timedelta(1)), outcome="passed")
    assert judged.verdict == "nonconformant"
    assert judged.claims[0].reasons == ["waiver 1 expired on 2030-06-14"]


@pytest.mark.parametrize("outcome", ["skipped", "deselected", "not-run", "missing"])
def test_case_that_did_not_run_cannot_be_waived(outcome):
    judged = judge(waiver(FAILING), outcome=outcome)
    assert (judged.verdict, judged.waivers[0].status) == ("incomplete", WaiverStatus.UNTRIED)


def test_waiving_everything_qualifies_nothing():
    assert result(case("failed"), waivers=[waiver("*")]).verdict == "nonconformant"


def test_stale_pattern_beside_a_needed_one_is_named():
    assert "nothing to excuse in gone" in describe(judge(waiver([FAILING, "gone"])).waivers[0])


def test_waiver_holds_for_its_own_target_and_worker():
    claims = [Claim(target="sm90", arch="sm_90"), Claim(target="cdna4", arch="gfx950")]
    both = {"targets": ["sm90", "cdna4"]}
    cases = case(**both), case("failed", "b", **both)
    judged = result(*cases, claims=claims, waivers=[waiver("b", target="sm90")])
    assert [claim.verdict for claim in judged.claims] == ["waived", "nonconformant"]

    cases = case(), case("failed", "b", stack=0), case("failed", "c", stack=1)
    waivers = [waiver("*", stack={"driver": "2"})]
    judged = result(*cases, other_stacks=[stack(driver="2")], waivers=waivers)
    assert [case.waived for case in judged.cases] == [[], [], ["sm90"]]


def test_version_is_read_as_text(tmp_path):
    (tmp_path / "w.yaml").write_text(FILE)
    (read,) = read_waivers(tmp_path / "w.yaml", ["sm90"])
    assert read == waiver(FAILING, target="sm90", stack={"torch": "2.10"}).waiver
    assert read.outcomes == ["wrong-result"]


@pytest.mark.parametrize("spelled", ["crash", "[crash]"])
def test_outcomes_may_be_one_or_a_list(tmp_path, spelled):
    (tmp_path / "w.yaml").write_text(f"{FILE}    outcomes: {spelled}\n".replace(": 1\n", ": 2\n"))
    assert read_waivers(tmp_path / "w.yaml", ["sm90"])[0].outcomes == ["crash"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format: 1", "format: 3", "`format` is 3"),
        ("reason: why", "reason: why\n    outcomes: [failed]", r"'failed' - at `.*outcomes\[0\]`"),
        (
            "    expires: 2030-06-15\n",
            "",
            r"missing required field `expires` - at `\$.waivers\[0\]`",
        ),
        ("2030-06-15", "15/06/2030", r"date, not YYYY-MM-DD - at `\$.waivers\[0\].expires`"),
        ("reason: why", "reason: ''", r"at `\$.waivers\[0\].reason`"),
        ("reason", "raeson", "unknown field `raeson`"),
        ("sm90", "sm9", "unknown target 'sm9' .did you mean 'sm90'"),
        ("torch", "pytorch", "'pytorch'"),
        ("    link", "   link", "line 7"),
    ],
)
def test_bad_file_names_itself_the_place_and_the_cause(tmp_path, old, new, cause):
    (tmp_path / "w.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(InputError, match=rf"w\.yaml: .*{cause}"):
        read_waivers(tmp_path / "w.yaml", ["sm90"])
