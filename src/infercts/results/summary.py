"""The lines that open and close a run in a terminal."""

from collections import Counter
from collections.abc import Sequence

from infercts.protocol import OPERATIONS
from infercts.results import card_memory
from infercts.results.causes import Cause, causes
from infercts.results.coverage import coverage_lines
from infercts.results.records import Case, Claim, Outcome, Result, Stack, Verdict
from infercts.results.requirements import unmet_in_run
from infercts.results.text import circumstances, claim_line, counts, one_line, printable
from infercts.results.verdict import tally
from infercts.results.waivers import describe

_MOST_CAUSES, _MOST_OTHERS, _MOST_REASONS = 10, 3, 12


def opening(stack: Stack) -> list[str]:
    if device := stack.device:
        hardware = " ".join(filter(None, (device.model, device.id)))
        driver = f"{device.driver}, {device.runtime}"
    else:
        hardware, driver = "cpu (no GPU; Triton kernels are interpreted)", "none"
    backend = " ".join(filter(None, (stack.backend, stack.backend_version)))
    searching = "" if stack.search_seed is None else f", --hypothesis-seed={stack.search_seed}"
    return [
        *([f"host: {stack.host}"] if stack.host else []),
        f"device: {hardware}",
        f"driver: {driver}",
        f"torch: {stack.torch}, Triton: {stack.triton or 'not installed'}, Python: {stack.python}",
        f"backend: {backend}, seed: {stack.seed}{searching}",
    ]


def quick_rehearsal(targets: Sequence[str]) -> list[str]:
    commands = [f"  infercts qualify --target {name} --rehearse" for name in targets]
    return [
        "There is no GPU, so only the smoke tier is rehearsed. For a whole list, run:",
        *commands,
    ]


def failures(result: Result) -> list[str]:
    """Each likely cause, with its smallest case in full."""
    found, lines = causes(result.cases), []
    for number, cause in enumerate(found[:_MOST_CAUSES], 1):
        smallest, *others = cause.cases
        lines += ["", *_heading(number, cause), *["The smallest:"] * bool(others)]
        lines += _account(smallest) + [f"Likewise: {case.id}" for case in others[:_MOST_OTHERS]]
        if (more := len(others) - _MOST_OTHERS) > 0:
            lines.append(f"Likewise: {more} more")
    return [printable(line) for line in lines + _further(found)]


def failures_in_short(result: Result) -> list[str]:
    """For plain pytest, which has printed every failure in full."""
    found, lines = causes(result.cases), []
    if sum(len(cause.cases) for cause in found) == 1:
        return []
    for number, cause in enumerate(found[:_MOST_CAUSES], 1):
        lines += [*_heading(number, cause), f"  The smallest: {cause.cases[0].id}"]
    return [printable(line) for line in [""] * bool(lines) + lines + _further(found)]


def _heading(number: int, cause: Cause) -> list[str]:
    return [f"Likely cause {number}, {cause.title}", *(f"  {line}" for line in cause.evidence)]


def _further(found: list[Cause]) -> list[str]:
    rest = found[_MOST_CAUSES:]
    count = sum(len(cause.cases) for cause in rest)
    return ["", f"{count} more cases failed, in {len(rest)} more groups."] if rest else []


def _account(case: Case) -> list[str]:
    return [case.reason or case.id, *(["It printed:", case.output.rstrip()] if case.output else [])]


def closing(result: Result) -> list[str]:
    if not result.cases and not result.claims and result.is_green:
        return []
    lines = ["", *_not_run(result.cases), *_scope(result), *_waivers(result), *_needs(result)]
    lines += coverage_lines(result.coverage)
    lines += [*circumstances(result), *card_memory.lines(result.card_memory)]
    if result.claims:
        lines.append(f"Not tested: {'; '.join(beyond_the_suite(result))}")
    lines += standings(result) + unmet_lines(unmet_in_run(result))
    return [printable(line) for line in lines + _last_words(result)]


def standings(result: Result) -> list[str]:
    """Each claim's verdict, and each subject's."""
    return [line for claim in result.claims for line in _claim(claim)]


def unmet_lines(unmet: dict[str, str]) -> list[str]:
    return [f"Required, and not met: {name}: {why}" for name, why in unmet.items()]


def _last_words(result: Result) -> list[str]:
    if result.claims:
        only_rehearsed = " (no card is qualified)" if result.verdict is Verdict.REHEARSAL else ""
        return [f"Verdict: {result.headline}{only_rehearsed}"]
    selected = [case for case in result.cases if case.outcome is not Outcome.DESELECTED]
    lines = [counts(tally(selected, (*result.selection.targets, "")[0]))] if selected else []
    lines += [f"  {reason}" for reason in result.reasons]
    if not result.is_green:
        is_qualification = result.command == "qualify" and not result.shard
        return [*lines, f"Verdict: {result.headline}" if is_qualification else "Not passed."]
    source = (
        "`infercts merge` gives one for all shards"
        if result.shard
        else "`infercts qualify` gives one"
    )
    return [*lines, f"Passed. No verdict is claimed; {source}."]


def _claim(claim: Claim) -> list[str]:
    lines = [claim_line(claim), *(f"  {reason}" for reason in claim.reasons)]
    width = max(map(len, claim.subjects), default=0) + 1
    for name, standing in claim.subjects.items():
        own = [reason for reason in standing.reasons if reason not in claim.reasons]
        said = "; ".join([counts(standing), *own])
        lines.append(f"  {name + ':':{width}} {standing.verdict.value}, {said}")
    if claim.verdict is Verdict.REHEARSAL and claim.only_on_silicon:
        lines.append(f"  only a {claim.arch} card can show:")
        lines += [f"    {what}" for what in claim.only_on_silicon]
    return lines


def _not_run(cases: list[Case]) -> list[str]:
    idle = Counter(
        one_line(f"{case.outcome.value}: {case.reason}")[:200]
        if case.reason
        else case.outcome.value
        for case in cases
        if case.outcome is not Outcome.PASSED and not case.outcome.is_failure
    )
    shown = idle.most_common(_MOST_REASONS)
    lines = [f"  {count:4} {why}" for why, count in shown]
    if others := idle.total() - sum(count for _, count in shown):
        lines.append(f"  {others:4} for other reasons")
    return ["Did not run:", *lines] if lines else []


def _waivers(result: Result) -> list[str]:
    lines = [
        one_line(f"Waiver {number} ({use.waiver.reason}; {use.waiver.link}): {describe(use)}")
        for number, use in enumerate(result.waivers, 1)
    ]
    return lines + [f"  waived: {case.id}" for case in result.cases if case.waived]


def _scope(result: Result) -> list[str]:
    absent = [operation for operation in OPERATIONS if operation not in result.scopes]
    lines = [f"  {name}: {said}" for name, it in result.scopes.items() if (said := it.describe())]
    lines += [f"  absent: {', '.join(absent)}"] * bool(absent and result.scopes)
    return ["The backend's scope:", *lines] if lines else []


def _needs(result: Result) -> list[str]:
    lines = [f"  {need}" for need in needs_not_tested(result)]
    return ["Needed, but not tested:", *lines] if lines else []


def beyond_the_suite(result: Result) -> list[str]:
    """What the release that wrote the result did not test. A model's needs begin with its name."""
    return [need for need in result.not_tested if ": " not in need]


def needs_not_tested(result: Result) -> list[str]:
    """What each --model needs, and the suite or the backend lacks."""
    left_out = Outcome.OUT_OF_SCOPE, Outcome.NOT_APPLICABLE
    outside = (case for case in result.cases if case.model and case.outcome in left_out)
    of_backend = dict.fromkeys(f"{case.model}: {case.reason}" for case in outside)
    return [*(need for need in result.not_tested if ": " in need), *of_backend]
