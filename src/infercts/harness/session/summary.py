"""The lines that open and close a run."""

from collections import Counter

from infercts.protocol import OPERATIONS
from infercts.results.records import NOT_TESTED, Case, Evidence, Outcome, Result, Stack, Verdict
from infercts.results.text import claim_line, one_line
from infercts.results.waivers import describe


def opening(stack: Stack) -> list[str]:
    if device := stack.device:
        size = f"{device.compute_units} units, {device.memory_bytes / 2**30:.0f} GiB"
        hardware = f"{device.name} ({device.arch}, {size})" + (f" {device.id}" if device.id else "")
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


def closing(result: Result) -> list[str]:
    if not result.cases and not result.claims and not result.problems:
        return []
    passed = [case for case in result.cases if case.outcome is Outcome.PASSED]
    by_evidence = Counter(case.evidence for case in passed)
    counts = ", ".join(f"{by_evidence[kind]} {kind.value}" for kind in Evidence)
    lines = ["", f"Passed, by evidence: {counts}"]
    if failed := sum(case.outcome.is_failure for case in result.cases):
        lines.append(f"Failed: {failed}")
    lines += _not_run(result.cases) + _scope(result) + _waivers(result)
    needs = [f"  {need}" for need in result.not_tested if need not in NOT_TESTED]
    lines += ["Needed, but not tested:", *needs] if needs else []
    if not result.claims:
        return [*lines, *result.problems, "No verdict: only a bare target marker claims one."]
    lines.append(f"Not tested: {'; '.join(NOT_TESTED)}")
    for claim in result.claims:
        lines.append(claim_line(claim))
        lines += [f"  {reason}" for reason in claim.reasons]
        if claim.verdict is Verdict.REHEARSAL and claim.only_on_silicon:
            lines.append(f"  only a {claim.arch} card can show:")
            lines += [f"    {what}" for what in claim.only_on_silicon]
    only_rehearsed = " (no card is qualified)" if result.verdict is Verdict.REHEARSAL else ""
    return [*lines, f"Verdict: {result.verdict.value}{only_rehearsed}"]


def _not_run(cases: list[Case]) -> list[str]:
    idle = Counter(
        f"{case.outcome.value}: {case.reason}" if case.reason else case.outcome.value
        for case in cases
        if case.outcome is not Outcome.PASSED and not case.outcome.is_failure
    )
    lines = [f"  {count:4} {why}" for why, count in idle.most_common()]
    return ["Did not run:", *lines] if lines else []


def _waivers(result: Result) -> list[str]:
    lines = [
        one_line(f"Waiver {number} ({use.waiver.reason}; {use.waiver.link}): {describe(use)}")
        for number, use in enumerate(result.waivers, 1)
    ]
    return lines + [f"  waived: {case.id}" for case in result.cases if case.waived]


def _scope(result: Result) -> list[str]:
    lines = []
    for operation in OPERATIONS:
        if operation not in result.scopes:
            lines.append(f"  {operation}: absent")
        elif declared := result.scopes[operation].describe():
            lines.append(f"  {operation}: {declared}")
    return ["The backend's scope:", *lines] if lines else []
