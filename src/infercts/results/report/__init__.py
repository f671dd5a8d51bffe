"""report.html: one file, with no script and nothing fetched."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import jinja2

from infercts.protocol import OPERATIONS
from infercts.results.causes import causes
from infercts.results.coverage import shares
from infercts.results.records import Case, Evidence, Outcome, Result, Verdict
from infercts.results.report import plots
from infercts.results.requirements import unmet_in_run
from infercts.results.summary import beyond_the_suite, needs_not_tested
from infercts.results.text import bounded, circumstances, counts, printable
from infercts.results.waivers import describe, listed

_MOST_CAUSES, _MOST_FAILURES, _MOST_REASONS, _MOST_CHARACTERS = 100, 300, 30, 4000
_MEANINGS = {
    Verdict.CONFORMANT: "The whole must-pass list passed on the target's silicon.",
    Verdict.PARTIAL: "Everything in the backend's scope passed on the target's silicon.",
    Verdict.WAIVED: "Some cases failed on the target's silicon, and waivers excuse them.",
    Verdict.REHEARSAL: "It did not run on the target's silicon, so no card is qualified.",
    Verdict.NONCONFORMANT: "A failure is not excused, or a waiver has expired or covers too much.",
    Verdict.INCOMPLETE: "Not everything that must pass has run, so no card is qualified.",
    None: "No failure is left unexcused, but this run claims no verdict and qualifies no card.",
}
_COLUMNS = ["on the card", "on the CPU", "compiled", "host-only", "failed", "waived", "not run"]
_COLUMN_OF = {Evidence.SILICON: "on the card", Evidence.COMPILED: "compiled"}


def template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(extent=plots.extent, runs=plots.runs)
    return pages.get_template(name)


def as_html(result: Result) -> str:
    groups = causes(result.cases)[:_MOST_CAUSES]
    shown = [(cause, cause.cases[: _MOST_FAILURES // len(groups)]) for cause in groups]
    waived = [case for case in result.cases if case.is_excused][:_MOST_FAILURES]
    failure_count = sum(case.outcome.is_failure or case.is_excused for case in result.cases)
    idle = Counter(
        (case.outcome.value, case.reason or "")
        for case in result.cases
        if _column(case) == "not run"
    )
    page = template("page.html").render(
        result=result,
        meaning=_MEANINGS[result.verdict],
        circumstances=circumstances(result),
        unmet=unmet_in_run(result),
        counts=counts,
        shares=shares,
        not_tested=beyond_the_suite(result),
        needs=needs_not_tested(result),
        operations=OPERATIONS,
        columns=_COLUMNS,
        subjects=_by_subject(result.cases),
        causes=shown,
        waived=waived,
        failure_count=failure_count,
        left_out=failure_count - len(waived) - sum(len(cases) for _, cases in shown),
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
    if case.outcome is not Outcome.PASSED:
        return "not run"
    return (
        "host-only"
        if case.host_only
        else _COLUMN_OF.get(case.evidence or Evidence.CPU, "on the CPU")
    )


def _by_subject(cases: Iterable[Case]) -> dict[str, Counter[str]]:
    columns: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        columns[case.subject or "other"][_column(case)] += 1
    return dict(sorted(columns.items()))


def _account(case: Case) -> str:
    """Its reason, without the name and the command, which are shown apart."""
    text = (case.reason or "").removeprefix(f"{case.id}\n").removesuffix(f"\nRerun: {case.rerun}")
    return bounded(text, _MOST_CHARACTERS)
