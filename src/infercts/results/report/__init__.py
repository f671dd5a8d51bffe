"""report.html: one file, with no script and nothing fetched."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import jinja2

from infercts.protocol import OPERATIONS
from infercts.results.records import NOT_TESTED, Case, Evidence, Outcome, Result, Verdict
from infercts.results.report import plots
from infercts.results.text import printable
from infercts.results.waivers import describe, listed

_MOST_FAILURES, _MOST_REASONS, _MOST_CHARACTERS = 300, 30, 4000
_MEANINGS = {
    Verdict.CONFORMANT: "The whole must-pass list passed, or is waived, on the target's silicon.",
    Verdict.PARTIAL: "All passed on the target's silicon, within the scope the backend declares.",
    Verdict.REHEARSAL: "All that ran passed, but not on the target's silicon.",
    Verdict.NONCONFORMANT: "A case failed, crashed or hung, or a waiver has expired.",
    Verdict.INCOMPLETE: "Not all that must pass was shown: no card is qualified.",
}
_COLUMNS = [*(kind.value for kind in Evidence), "failed", "waived", "not run"]


def as_html(result: Result) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    failures = [case for case in result.cases if case.outcome.is_failure or case.waived]
    idle = Counter(
        (case.outcome.value, case.reason or "")
        for case in result.cases
        if _column(case) == "not run"
    )
    page = pages.get_template("page.html").render(
        result=result,
        meaning=_MEANINGS[result.verdict],
        not_tested=NOT_TESTED,
        needs=[need for need in result.not_tested if need not in NOT_TESTED],
        operations=OPERATIONS,
        columns=_COLUMNS,
        subjects=_by_subject(result.cases),
        failures=sorted(failures, key=lambda case: case.is_excused)[:_MOST_FAILURES],
        failure_count=len(failures),
        idle=idle.most_common(_MOST_REASONS),
        idle_count=idle.total(),
        margins=plots.margins(result.cases),
        speeds=plots.speeds(result.cases),
        memory=plots.memory(result.cases),
        account=_account,
        describe=describe,
        listed=listed,
    )
    return printable(page)


def _column(case: Case) -> str:
    if case.is_excused:
        return "waived"
    if case.outcome.is_failure:
        return "failed"
    return (case.evidence or Evidence.CPU).value if case.outcome is Outcome.PASSED else "not run"


def _by_subject(cases: Iterable[Case]) -> dict[str, Counter[str]]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        subject = case.id.partition("::")[0].removeprefix("suite/").partition("/")[0]
        counts[subject][_column(case)] += 1
    return dict(sorted(counts.items()))


def _account(case: Case) -> str:
    """Its reason, without the name and the command, which are shown apart."""
    text = (case.reason or "").removeprefix(f"{case.id}\n").removesuffix(f"\nRerun: {case.rerun}")
    return text if len(text) <= _MOST_CHARACTERS else f"…{text[-_MOST_CHARACTERS:]}"
