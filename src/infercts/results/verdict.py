"""The verdict, from a result's records alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from infercts.protocol import FAMILIES, SUBJECT_OF
from infercts.results.asked import unanswered
from infercts.results.coverage import coverage_of
from infercts.results.must_pass import PIN_COMMAND
from infercts.results.records import (
    Case,
    Claim,
    Evidence,
    Outcome,
    Result,
    Standing,
    Verdict,
    WaiverStatus,
)
from infercts.results.requirements import unmet_in_run
from infercts.results.waivers import waived

FAILED, BAD_USAGE, UNFINISHED = 1, 2, 10


def exit_status(result: Result) -> int:
    if result.verdict is Verdict.NONCONFORMANT:
        return FAILED
    return 0 if result.is_green and not unmet_in_run(result) else UNFINISHED


def judged(result: Result) -> Result:
    """`result` with its waivers applied, each claim's verdict, and the worst of them as its own."""
    result = replace(result, coverage=coverage_of(result.cases))
    if not result.claims:
        return _without_claims(waived(result, result.selection.targets))
    result = waived(result, [claim.target for claim in result.claims])
    claims = [_judged_claim(result, claim) for claim in result.claims]
    worst = min((claim.verdict for claim in claims), key=lambda verdict: verdict.rank)
    return replace(result, claims=claims, verdict=worst, reasons=[])


def _without_claims(result: Result) -> Result:
    """A shard, `infercts check` or a narrowed pytest can fail, but never qualifies a card."""
    cases = [case for case in result.cases if case.outcome is not Outcome.DESELECTED]
    open_cases = [case for case in cases if not case.is_excused]
    failures = _counted(open_cases, Outcome.FAILED, Outcome.CRASHED) + _expired(result)
    gaps = _problems(result, cases) + _counted(open_cases, Outcome.UNSUPPORTED, Outcome.NOT_RUN)
    if result.shard:  # the rest can be judged only when all shards are there
        if any(_is_on_its_card(result, claim) for claim in result.shard.claims):
            gaps += _counted([case for case in cases if case.targets], Outcome.SKIPPED)
    else:
        failures += _waived_too_much(result.cases, [case for case in cases if case.is_excused])
        gaps += [] if result.problems else unanswered(result, result.cases)
        if result.command == "check" and not failures and not gaps:
            # The command that reruns a failure names its case, which may be any.
            ran = [c for c in cases if c.outcome is Outcome.PASSED or c.waived]
            ran = ran if result.selection.cases else [c for c in ran if c.operation or c.builds]
            gaps += [] if ran else ["no case ran the backend"]
    verdict = Verdict.NONCONFORMANT if failures else Verdict.INCOMPLETE if gaps else None
    return replace(result, verdict=verdict, reasons=failures + gaps)


def _judged_claim(result: Result, claim: Claim) -> Claim:
    cases = [case for case in result.cases if claim.target in case.targets]
    by_subject = defaultdict(list)
    for case in cases:
        if case.subject:
            by_subject[case.subject].append(case)
    names = [
        *(name for name in FAMILIES if name in by_subject),
        *sorted({*by_subject} - {*FAMILIES}),
    ]
    subjects = {name: _standing(result, claim, by_subject[name], name) for name in names}
    return replace(claim, subjects=subjects, **asdict(_standing(result, claim, cases, None)))


def _standing(result: Result, claim: Claim, cases: list[Case], subject: str | None) -> Standing:
    verdict, reasons = _judge(result, claim, cases, subject)
    return replace(tally(cases, claim.target), verdict=verdict, reasons=reasons)


def tally(cases: list[Case], target: str) -> Standing:
    passed = [case for case in cases if case.outcome is Outcome.PASSED]
    return Standing(
        must_pass=len(cases),
        passed=len(passed),
        waived=sum(target in case.waived for case in cases),
        on_card=sum(case.evidence is Evidence.SILICON for case in passed),
        host_only=sum(case.host_only for case in cases),
        host_only_passed=sum(case.host_only for case in passed),
    )


def _judge(
    result: Result, claim: Claim, cases: list[Case], subject: str | None
) -> tuple[Verdict, list[str]]:
    """Of a whole list, or of one subject's cases on it."""
    excused = [case for case in cases if claim.target in case.waived]
    open_cases = [case for case in cases if claim.target not in case.waived]
    # A missing case's subject is not known, so it counts against each.
    problems = _problems(result, [case for case in result.cases if claim.target in case.targets])
    failures = _counted(open_cases, Outcome.FAILED, Outcome.CRASHED)
    if failures := failures + _expired(result) + _waived_too_much(cases, excused):
        return Verdict.NONCONFORMANT, failures + problems

    scopes = [
        scope for name, scope in result.scopes.items() if subject in (None, SUBJECT_OF.get(name))
    ]
    if subject in FAMILIES and not scopes:
        return Verdict.INCOMPLETE, ["the backend has none of its operations"]
    gaps = problems + _counted(open_cases, Outcome.UNSUPPORTED, Outcome.NOT_RUN)
    passed = [case for case in cases if case.outcome is Outcome.PASSED]
    executed = [c for c in passed if c.operation and c.evidence in (Evidence.SILICON, Evidence.CPU)]
    if not result.problems:
        if not executed and subject in (None, *FAMILIES):
            gaps.append("no case ran the backend")
        elif not passed:
            gaps.append("none of its cases ran")
        gaps += unanswered(result, cases, subject)
    waivers = [f"{len(excused)} waived"] if excused else []
    if not _is_on_its_card(result, claim):
        device = result.stack.device
        where = f"{device.name} ({device.arch})" if device else "the CPU"
        wanted = f"not on {claim.arch}" if claim.arch else "which has no target file"
        return (
            (Verdict.INCOMPLETE, gaps)
            if gaps
            else (Verdict.REHEARSAL, [f"ran on {where}, {wanted}"])
        )

    gaps += _counted(open_cases, Outcome.SKIPPED, Outcome.DESELECTED)
    if elsewhere := sum(case.arch != claim.arch for case in executed):
        gaps.append(f"{elsewhere} ran on another device than {claim.arch}")
    if result.conditions_off:
        gaps.append(f"serving conditions were turned off: {', '.join(result.conditions_off)}")
    if not result.whole_suite:
        gaps.append("only part of the suite was collected")
    if gaps:
        return Verdict.INCOMPLETE, gaps
    left_out = _counted(open_cases, Outcome.OUT_OF_SCOPE)
    is_narrow = left_out or any(scope.narrows() for scope in scopes)
    scope_only = ["for the backend's scope only", *left_out] if is_narrow else []
    if waivers:
        return Verdict.WAIVED, waivers + scope_only
    return (Verdict.PARTIAL if is_narrow else Verdict.CONFORMANT), scope_only


def _is_on_its_card(result: Result, claim: Claim) -> bool:
    return any(stack.device and stack.device.arch == claim.arch for stack in result.all_stacks)


def _counted(cases: list[Case], *outcomes: Outcome) -> list[str]:
    count = Counter(case.outcome for case in cases)
    return [f"{count[outcome]} {outcome.value}" for outcome in outcomes if count[outcome]]


def _problems(result: Result, cases: list[Case]) -> list[str]:
    if not (missing := [case.id for case in cases if case.outcome is Outcome.MISSING]):
        return list(result.problems)
    gone = f"{len(missing)} missing from the suite, such as {missing[0]}"
    return [*result.problems, f"{gone}; if that is meant, run `{PIN_COMMAND}`"]


def _expired(result: Result) -> list[str]:
    return [
        f"waiver {number} expired on {use.waiver.expires}"
        for number, use in enumerate(result.waivers, 1)
        if use.status is WaiverStatus.EXPIRED
    ]


def _waived_too_much(cases: list[Case], excused: list[Case]) -> list[str]:
    waived_of = Counter(map(_tries, excused))
    listed = Counter(_could_fail(cases) if excused else ())
    return [
        f"waivers cover {count} of the {listed[name]} cases of {name}, which is over half"
        for name, count in waived_of.items()
        if name and count > listed[name] / 2
    ]


def _tries(case: Case) -> str | None:
    """Its operation, or its subject if that is no family of operations."""
    return case.operation or (None if case.subject in FAMILIES else case.subject)


def _could_fail(cases: list[Case]) -> Iterator[str | None]:
    """What each case tries. Those outside the scope must not make a dead kernel look healthy."""
    tried_in = defaultdict(set)
    for case in cases:
        if case.operation:
            tried_in[case.id.partition("::")[0]].add(case.operation)
    for case in cases:
        if not case.outcome.is_finished:  # its operation is not known, but its neighbours' is
            neighbours = tried_in[case.id.partition("::")[0]]
            yield min(neighbours) if len(neighbours) == 1 else _tries(case)
        elif case.outcome is Outcome.PASSED or case.failure:
            yield _tries(case)
