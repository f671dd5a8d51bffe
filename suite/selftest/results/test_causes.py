"""Failures are grouped by their likely cause, and nothing is claimed that chance could explain."""

import itertools
import random

import pytest
import torch
from msgspec.structs import replace

from infercts.harness.cases.checks import Mismatch, assert_within
from infercts.harness.cases.clues import clues_of
from infercts.harness.cases.rig import CaseFailure
from infercts.results import summary
from infercts.results.causes import causes
from infercts.results.journal import Journal
from infercts.results.records import Clues, Shard
from infercts.results.report import as_html
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named
from suite.selftest.results.made_up import case, result

pytestmark = pytest.mark.selftest

_CHOICES = (
    ["", "fp8-cache"],
    ["", "window window=69"],
    [f"page_size={size}" for size in (16, 64, 256)],
    [f"seq_len={length}" for length in (33, 200, 2049, 4100)],
    ["dtype=float16", "dtype=bfloat16"],
    ["", "off=poison,padding"],
)


def cases_where(fails, needs=()):
    made = []
    for number, words in enumerate(itertools.product(*_CHOICES)):
        inputs = " ".join(filter(None, words))
        clues = Clues(symptom="wrong values in out", size=1000 - number, needs=list(needs))
        failure = {"clues": clues, "reason": f"c{number}\nwhy"} if fails(inputs) else {}
        made.append(case("failed" if failure else "passed", f"c{number}", inputs=inputs, **failure))
    return made


@named(
    "fault",
    {
        "two traits": (
            lambda x: "fp8" in x and "size=64" in x,
            [["page size 64", "fp8-cache"]],
        ),
        "threshold": (lambda x: "2049" in x or "4100" in x, [["seq len at least 2049"]]),
        "absence": (lambda x: "fp8" not in x, [["no fp8-cache"]]),
        "two faults": (lambda x: "fp8" in x or "size=16" in x, [["fp8-cache"], ["page size 16"]]),
        "everything": (lambda x: True, [None]),
    },
)
def test_what_failing_cases_share_is_found(fault):
    fails, expected = fault
    found = causes(cases_where(fails))
    assert [cause.finding and cause.finding.traits for cause in found] == expected
    assert not any(cause.finding and cause.finding.passed_alike for cause in found)


@pytest.mark.parametrize("share", [0.01, 0.05, 0.3])
def test_random_failures_get_no_explanation(share):
    chance = random.Random(0)
    runs = [causes(cases_where(lambda _: chance.random() < share)) for _ in range(50)]
    assert sum(len(found) > 1 or any(it.finding for it in found) for found in runs) <= 1


def test_passes_without_the_needed_condition_are_no_evidence():
    (cause,) = causes(cases_where(lambda x: "fp8" in x and "off" not in x, ["poison"]))
    assert cause.evidence == [
        "Only under the serving condition poison.",
        "Only with fp8-cache. Of 48 comparable cases that passed, none had that.",
    ]


def test_other_symptoms_conditions_and_operations_are_other_causes():
    def failed(name, symptom="s", needs=(), **fields):
        return case("failed", name, clues=Clues(symptom=symptom, size=1, needs=[*needs]), **fields)

    cases = [failed("a", needs=["poison"]), failed("b", needs=["poison", "padding"]), failed("c")]
    cases += [failed("d", "other"), failed("e", operation="topk")]
    cases += [case("crashed", f"f{n}", reason=f"f{n}\nIt hung for {n}.5 s") for n in (1, 2)]
    groups = [[it.id for it in cause.cases] for cause in causes(cases)]
    assert groups == [["a", "b"], ["f1", "f2"], ["c"], ["d"], ["e"]]


def test_terminal_and_report_begin_with_the_smallest_case():
    run = result(*cases_where(lambda x: "fp8" in x))
    shown = "\n".join(summary.failures(run))
    assert "96 cases of sconv: wrong values in out\n  Only with fp8-cache." in shown
    assert "The smallest:\nc191\nwhy\nLikewise: c190" in shown
    assert len(shown) < 400
    assert summary.failures_in_short(run)[-1] == "  The smallest: c191"
    html = as_html(run)
    assert html.index("Only with fp8-cache") < html.index("c191") < html.index("c190")


def test_inputs_are_stored_only_where_they_may_explain_a_failure():
    def kept(opening):
        return [it.id for it in Journal(opening).result().cases if it.inputs]

    cases = [case(inputs="x"), case(id="b", operation="topk", inputs="x")]
    assert kept(result(*cases)) == []
    assert kept(result(*cases, case("failed", "c"))) == ["a"]
    assert kept(replace(result(*cases), shard=Shard(number=1, count=2))) == ["a", "b"]


def test_map_shows_the_wrong_rows_and_columns():
    got, want = torch.zeros(2, 3, 2, 48)
    got[1, 1], got[2, 0, 0] = 1, 1
    with pytest.raises(Mismatch) as raised:
        assert_within("out", got, want, want)
    clues = clues_of(raised.value, 1)
    assert clues.map.cells.split() == ["." * 48, "." * 24 + "#" * 24, "+" + "." * 47]
    html = as_html(result(case("failed", clues=clues)))
    assert "is wrong in 2 of 3 rows and 49 of 96 columns" in html
    assert '<rect class="all" x="304.0" y="34.0" width="240.0"' in html


def test_map_is_true_to_scale():
    got, want = torch.zeros(2, 64)
    got[48:] = 1
    with pytest.raises(Mismatch) as raised:
        assert_within("out", got, want, want)
    assert clues_of(raised.value, 1).map.cells == "." * 36 + "#" * 12


def test_a_real_failure_carries_its_clues_and_inputs(rig_with):
    rig = rig_with("suite.selftest.backends.faulty:ReadsWholePages")
    with pytest.raises(CaseFailure) as raised:
        check(rig, ATTENTION, ATTENTION.typical.but(sinks=True))
    clues = raised.value.clues
    assert (clues.symptom, clues.needs) == ("wrong values in out", ["poison"])
    assert clues.size > 233 * 2 * 128 * 2 * 2
    assert rig.inputs.startswith("sinks dtype=bfloat16 head_size=128 page_size=16 heads=6")
