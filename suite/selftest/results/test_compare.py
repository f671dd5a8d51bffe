"""`infercts compare` tells each kind of change from the others."""

import pytest

from infercts.results.compare import Kind, compare
from infercts.results.files import write_result
from infercts.results.records import Example, FailureKind
from suite.naming import named
from suite.selftest.results.made_up import case, result, stack, waiver

pytestmark = pytest.mark.selftest

EXAMPLE = Example(seed=1, target="sm90", input={"n": 1})
SEARCHED = case(figures={"examples": 9}, bound_used=0.1)
FOUND = case("failed", example=EXAMPLE)
ALWAYS_FAILS = case("failed", "z")  # so that the verdict stays as it is
NEXT_NIGHT = {"stack": stack(search_seed=2)}


def timed(microseconds, noise=1):
    return case(figures={"microseconds": microseconds, "noise_microseconds": noise})


@named(
    "change",
    {
        "broke": (case(), case("failed"), {}, Kind.BROKE),
        "broke-on-the-next-night": (case(), case("crashed"), NEXT_NIGHT, Kind.BROKE),
        "property-broke": (SEARCHED, FOUND, {}, Kind.BROKE),
        "new-input": (SEARCHED, FOUND, NEXT_NIGHT, Kind.NEW_INPUT),
        "new-seed": (case(), case("failed"), {"stack": stack(seed=1)}, Kind.NEW_INPUT),
        "new-case": (case(id="b", outcome="skipped"), case("failed"), {}, Kind.NEW_CASE),
        "waived": (case(), case("failed"), {"waivers": [waiver()]}, Kind.WAIVED),
        "crashes-now": (case("failed"), case("crashed"), {}, Kind.OTHER_KIND),
        "raises-now": (
            case("failed"),
            case("failed", failure=FailureKind.ERROR),
            {},
            Kind.OTHER_KIND,
        ),
        "fixed": (case("failed"), case(), {}, Kind.FIXED),
        "not-drawn-again": (FOUND, SEARCHED, NEXT_NIGHT, Kind.UNSEEN),
        "skipped": (case(), case("skipped"), {}, Kind.STOPPED),
        "failure-hidden": (case("failed"), case("out-of-scope"), {}, Kind.STOPPED),
        "removed": (case(), case(id="b"), {}, Kind.STOPPED),
        "margin": (case(bound_used=0.4), case(bound_used=0.6), {}, Kind.MARGIN),
        "margin-hardly": (case(bound_used=0.01), case(bound_used=0.03), {}, None),
        "margin-elsewhere": (
            SEARCHED,
            case(figures={"examples": 3}, bound_used=1),
            NEXT_NIGHT,
            None,
        ),
        "slower": (timed(100), timed(115), {}, Kind.SLOWER),
        "noise": (timed(100, 8), timed(115, 8), {}, None),
        "drift": (timed(100, 0), timed(102, 0), {}, None),
        "faster": (timed(100), timed(50), {}, None),
        "slower-model": (timed(100), timed(200), {"stack": stack(name="small")}, None),
    },
)
def test_kind_of_change(change):
    before, after, fields, kind = change
    (found,) = compare([result(before, ALWAYS_FAILS)], [result(after, ALWAYS_FAILS, **fields)])
    assert [c.kind for c in found.changes] == [*filter(None, [kind]), Kind.STILL_FAILING]
    bad = Kind.BROKE, Kind.NEW_INPUT, Kind.NEW_CASE, Kind.STOPPED, Kind.SLOWER, Kind.OTHER_KIND
    assert found.is_regression == (kind in bad)


def test_worse_verdict_alone_is_a_regression():
    (found,) = compare([result(case())], [result(case(), problems=["it was interrupted"])])
    assert found.is_regression


def test_new_result_is_a_regression_only_if_it_fails():
    def on(card, outcome="passed"):
        return result(case(outcome), stack=stack(card=card))

    for outcome, is_regression in ("passed", False), ("failed", True), ("not-run", True):
        found = compare([on("1")], [on("1"), on("2", outcome)])
        assert [comparison.is_regression for comparison in found] == [False, is_regression]


def test_results_pair_by_card_and_then_by_model():
    def on(card, name="big"):
        return result(case(), stack=stack(card=card, name=name))

    found = compare([on("1"), on("2"), on("3", "old")], [on("4"), on("1"), on("5", "new")])

    pairs = [[side and side.stack.device.id for side in (c.old, c.new)] for c in found]
    assert pairs == [["2", "4"], ["1", "1"], [None, "5"], ["3", None]]
    assert [comparison.is_regression for comparison in found] == [False, False, False, True]


def test_command_shows_the_stack_and_keeps_text_as_text(command, tmp_path):
    hostile = "`<b>` @all \x1b[2J\n# title"
    write_result(result(case()), tmp_path / "old" / "card-0")
    write_result(result(case("failed")), tmp_path / "old" / "earlier-1" / "card-0")
    after = result(case("failed", rerun=hostile), stack=stack(driver="2", torch="2.11.0"))
    write_result(after, tmp_path / "new")

    assert command("compare", "old", "old") == (
        0,
        "card 1, b: conformant to conformant\n\nNo regression.\n",
    )
    status, said = command("compare", "old", "new/result.json", "--markdown")

    assert status == 1
    assert "- `driver`: `1` to `2`\n- `torch`: `2.10.0` to `2.11.0`\n" in said
    assert "### New failures: used to pass (1)\n- `a`: `` `<b>` @all \\x1b[2J # title ``\n" in said
