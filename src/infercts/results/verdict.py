"""The verdict, from a result's records alone."""

from collections import Counter

from msgspec.structs import replace

from infercts.results.must_pass import PIN_COMMAND
from infercts.results.records import Case, Claim, Evidence, Outcome, Result, Verdict, WaiverStatus
from infercts.results.waivers import waived

EXIT_CODES = {
    Verdict.CONFORMANT: 0,
    Verdict.PARTIAL: 0,
    Verdict.REHEARSAL: 0,
    Verdict.NONCONFORMANT: 1,
    Verdict.INCOMPLETE: 10,
}


def judged(result: Result) -> Result:
    """`result` with its waivers applied, each claim's verdict, and the worst of them as its own."""
    result, claims = waived(result, [claim.target for claim in result.claims]), []
    for claim in result.claims:
        cases = [case for case in result.cases if claim.target in case.targets]
        verdict, reasons = _judge(result, claim, cases)
        passed = sum(case.outcome is Outcome.PASSED for case in cases)
        excused = sum(claim.target in case.waived for case in cases)
        claim = replace(claim, must_pass=len(cases), passed=passed, waived=excused)
        claims.append(replace(claim, verdict=verdict, reasons=reasons))
    verdicts = [claim.verdict for claim in claims] or [Verdict.INCOMPLETE]
    return replace(result, claims=claims, verdict=min(verdicts, key=lambda v: v.rank))


def _judge(result: Result, claim: Claim, cases: list[Case]) -> tuple[Verdict, list[str]]:
    count = Counter(case.outcome for case in cases if claim.target not in case.waived)

    def counted(*outcomes: Outcome) -> list[str]:
        return [f"{count[outcome]} {outcome.value}" for outcome in outcomes if count[outcome]]

    problems = list(result.problems)
    if count[Outcome.MISSING]:
        example = next(case.id for case in cases if case.outcome is Outcome.MISSING)
        problems.append(
            f"{count[Outcome.MISSING]} missing from the suite, such as {example}; "
            f"if that is meant, run `{PIN_COMMAND}`"
        )
    expired = [
        f"waiver {number} expired on {use.waiver.expires}"
        for number, use in enumerate(result.waivers, 1)
        if use.status is WaiverStatus.EXPIRED
    ]
    if failures := counted(Outcome.FAILED, Outcome.CRASHED) + expired:
        return Verdict.NONCONFORMANT, failures + problems

    executed = [
        case
        for case in cases
        if case.outcome is Outcome.PASSED
        and case.operation
        and case.evidence in (Evidence.SILICON, Evidence.CPU)
    ]
    gaps = problems + counted(Outcome.UNSUPPORTED, Outcome.NOT_RUN)
    if not executed and not result.problems:
        gaps.append("no case ran the backend")
    device = result.stack.device
    if not any(stack.device and stack.device.arch == claim.arch for stack in result.all_stacks):
        if gaps:
            return Verdict.INCOMPLETE, gaps
        where = f"{device.name} ({device.arch})" if device else "the CPU"
        wanted = f"not on {claim.arch}" if claim.arch else "which has no target file"
        return Verdict.REHEARSAL, [f"ran on {where}, {wanted}"]

    gaps += counted(Outcome.SKIPPED, Outcome.DESELECTED)
    if elsewhere := sum(case.arch != claim.arch for case in executed):
        gaps.append(f"{elsewhere} ran on another device than {claim.arch}")
    if result.conditions_off:
        gaps.append(f"serving conditions were turned off: {', '.join(result.conditions_off)}")
    if not result.whole_suite:
        gaps.append("only part of the suite was collected")
    if gaps:
        return Verdict.INCOMPLETE, gaps
    if count[Outcome.OUT_OF_SCOPE] or any(scope.narrows() for scope in result.scopes.values()):
        return Verdict.PARTIAL, ["for the backend's scope only", *counted(Outcome.OUT_OF_SCOPE)]
    return Verdict.CONFORMANT, []
