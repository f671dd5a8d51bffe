"""--cases: a user's file becomes cases, and a mistake in it is named."""

import re
import shlex
import time

import msgspec
import pytest

from infercts.errors import InputError
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import Condition
from infercts.results.own_cases import TEST, as_yaml, read_own_cases
from infercts.results.records import Selection
from suite.families import OPERATIONS
from suite.naming import named
from suite.own import test_cases as own_tests
from suite.own.reading import case_of
from suite.selftest.results.made_up import case, result

pytestmark = pytest.mark.selftest

FILE = """\
format: 1
cases:
  - name: mine
    operation: paged_attention
    requests: [[1, 70], [3, 20]]
"""


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "cases.yaml").write_text(text)
        (own,) = read_own_cases([tmp_path / "cases.yaml"])
        return own, case_of(own)

    return run


@named("operation", OPERATIONS)
def test_the_suites_own_cases_can_be_written_and_read(read, operation):
    classes = [change for axis in operation.axes.values() for change in axis.values()]
    for given in (*operation.unit_tests, *(change(operation.typical) for change in classes)):
        fields = msgspec.json.decode(msgspec.json.encode(given))
        assert read(as_yaml("007", operation.name, fields))[1] == given


@named(
    "mistake",
    {
        "field": (
            "    head_sise: 64",
            "case 1 (mine): unknown field 'head_sise' (did you mean 'head_size'?)",
        ),
        "dtype": (
            "    dtype: bfloat",
            "`dtype`: unknown value 'bfloat' (did you mean 'bfloat16'?)",
        ),
        "pattern": ("    pattern: nedles", "(did you mean 'needles'?)"),
        "choice": ("    pool: fuse", "(did you mean 'fused'?)"),
        "condition": ("    off: [poisson]", "(did you mean 'poison'?)"),
        "type": (
            "    heads: [8, many]",
            "`heads`: Expected `int`, got other text - at `heads[1]`",
        ),
        "zero": ("    heads: [8, 0]", "`heads` holds 0, outside 1 to"),
        "nan": ("    scale: nan", "`scale` holds nan"),
        "number": ("    splits: 100000", "`splits` holds 100000, outside 1 to 65536"),
        "size": (
            "    head_size: 65536\n    heads: [4096, 1]",
            "elements; the limit is 268,435,456",
        ),
        "top": ("case: []", "unknown field 'case' (did you mean 'cases'?)"),
        "operation": (
            "  - {name: b, operation: top_k}",
            "case 2 (b): unknown operation 'top_k' (did you mean 'topk'?)",
        ),
        "key": ("  - {name: b, opration: topk}", "case 2: unknown field 'opration' (did you mean"),
        "name": ("  - {name: mine, operation: topk}", "its name is taken"),
    },
)
def test_mistake_gets_the_file_the_place_and_the_nearest_name(read, mistake):
    line, message = mistake
    with pytest.raises(InputError, match=rf"cases\.yaml: .*{re.escape(message)}"):
        read(FILE + line)


@named(
    "requests",
    {
        "backwards": ("[[70, 1]]", "a request is"),
        "empty": ("[]", "is empty"),
        "oracle": ("[[100000, 100000]]", "products; the limit"),
        "many": (str([[1, 2]] * 5000), "5000 items"),
    },
)
def test_impossible_requests_are_refused_quickly(read, requests):
    began = time.process_time()
    with pytest.raises(InputError, match=requests[1]):
        read(FILE.replace("[[1, 70], [3, 20]]", requests[0]))
    assert time.process_time() - began < 2


def test_operation_that_shares_its_record_gets_its_own_default(read):
    assert read(FILE.replace("paged_attention", "indexer_layer"))[1].operation == "indexer_layer"


def test_failure_prints_a_file_that_fails_alike(read, rig_with):
    def failure(text):
        rig = rig_with("suite.selftest.backends.faulty:ReadsWholePages")
        with pytest.raises(CaseFailure) as raised:
            own_tests.test_case(rig, OPERATIONS["paged_attention"], read(text))
        return str(raised.value)

    said = failure(FILE + "    sinks: yes\n    pattern: normal")
    assert said.startswith(FILE)
    assert failure(re.split(r"\n(?=\d)", said)[0]) == said


def test_case_that_makes_no_sense_is_not_blamed_on_the_backend(read, rig_with):
    rig = rig_with("suite.selftest.backends.right:Right")
    with pytest.raises(pytest.skip.Exception, match=r"case 1 \(mine\) is invalid"):
        own_tests.test_case(rig, OPERATIONS["paged_attention"], read(FILE + "    heads: [7, 2]"))
    assert rig.skipped_as == "not-run"


def test_each_selected_case_must_reach_the_backend():
    def reasons(*cases):
        selection = Selection(targets=["sm90"], own_cases=["a (0)", "b (0)"])
        return result(case(id="other"), *cases, claims=[], selection=selection).reasons

    ran = case(id=f"{TEST}[a/default]")
    assert reasons(ran, case("out-of-scope", f"{TEST}[a/reuse]")) == []
    assert reasons(ran, case("out-of-scope", f"{TEST}[b/default]", reason="no fp8")) == [
        "b was asked for, but none of its cases reached the backend (no fp8)"
    ]
    assert reasons() == ["--cases was given, but none of its cases is selected"]


@pytest.mark.slow
def test_file_runs_under_every_condition_and_its_rerun_command_works(shell, tmp_path):
    (tmp_path / "my cases.yaml").write_text(FILE)
    backend = "--backend=suite.selftest.backends.faulty:RemembersLengths"
    ran = shell("infercts", "check", backend, "--cases", "my cases.yaml", "--out=out", "--", "-n1")
    cases = msgspec.json.decode((tmp_path / "out" / "result.json").read_bytes())["cases"]
    outcomes = {it["id"].removeprefix(f"{TEST}[mine/")[:-1]: it["outcome"] for it in cases}
    further = {it.value for it in Condition if not it.traits.default}
    assert (ran.returncode, set(outcomes)) == (1, {"default", "plain", *further}), ran.stdout
    assert [name for name, outcome in outcomes.items() if outcome == "failed"] == ["reuse"]
    again = shell(*shlex.split(re.search(r"Rerun: .*?(infercts check.*)", ran.stdout)[1]))
    assert (again.returncode, "also: [reuse]" in again.stdout) == (1, True), again.stdout
