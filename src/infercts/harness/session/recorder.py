"""Gathers every case's report into one result, which decides how the run ends."""

import time
from collections import defaultdict
from collections.abc import Generator
from datetime import datetime, timezone
from typing import Any

import msgspec
import pytest

from infercts.errors import InputError
from infercts.harness.cases.diagnosis import names
from infercts.harness.session import interrupts, summary
from infercts.harness.session.run import MUST_PASS, RUN
from infercts.harness.workers.fleet import Fleet
from infercts.provenance import suite_identity
from infercts.results.files import write_result
from infercts.results.must_pass import read_pin
from infercts.results.privacy import anonymous
from infercts.results.records import (
    NOT_TESTED,
    Case,
    Claim,
    Evidence,
    Outcome,
    Result,
    Stack,
    Verdict,
    WaiverStatus,
    WaiverUse,
)
from infercts.results.verdict import EXIT_CODES, judged
from infercts.results.waivers import read_waivers, waived
from infercts.targets import PORTABLE
from infercts.targets.detect import how_to_add

# Where a case reports more than once (phases, several workers), the worst stands.
_WORST_FIRST = [Outcome.CRASHED, Outcome.FAILED, Outcome.UNSUPPORTED, Outcome.SKIPPED]


class Recorder:
    def __init__(self, config: pytest.Config, fleet: Fleet) -> None:
        self._config, self._run = config, config.stash[RUN]
        self._started, self._clock = datetime.now(timezone.utc), time.monotonic()
        self._stack = self._run.stack()
        self._worker_stacks: list[Stack] = []
        self._stack_of: dict[Any, int] = {}  # by node
        self._suite = suite_identity(config.rootpath)
        self._pin = read_pin(config.rootpath) if self._run.claimed else None
        waivers = config.option.waivers
        self._waivers = read_waivers(waivers, [*self._run.targets, PORTABLE]) if waivers else []
        self._fleet, self._problems = fleet, list(dict.fromkeys(fleet.problems))
        # Workers say for themselves what keeps them from starting.
        if not fleet.posts and not fleet.problems and (obstacle := self._run.obstacle()):
            self._problems.append(obstacle)
        self._cannot_start = bool(self._problems) and not fleet.posts
        self._selected: set[str] = set()
        self._cases: dict[str, Case] = {}
        self._kernels: defaultdict[str, set[str]] = defaultdict(set)

    def complain(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)

    def _say(self, lines: list[str]) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            for line in lines:
                terminal.write_line(line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        interrupts.hold()  # pytest finishes no session that has not fully started
        # Not pytest_report_header, which -q hides.
        self._say(summary.opening(self._stack) + self._notices() + self._fleet.notices)
        return (yield)

    def _notices(self) -> list[str]:
        machine = self._run.machine
        if machine.card and machine.card.target.name == PORTABLE:
            return how_to_add(machine.card).splitlines()
        if machine.unusable_driver and not self._cannot_start:
            return [f"WARNING: {self._run.driver_warning()}"]
        return []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        interrupts.allow()
        return True if self._cannot_start else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool | None:
        return True if self._cannot_start else None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected.update(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        self._selected.update(ids)
        doing = node.slot.doing
        if doing.must_pass is not None:
            self._config.stash[MUST_PASS] = doing.must_pass
        stack = msgspec.convert(doing.stack | {"host": node.slot.post.host}, Stack)
        if stack not in self._worker_stacks:
            self._worker_stacks.append(stack)
            self._say([] if stack == self._stack else ["", *summary.opening(stack)])
        self._stack_of[node] = self._worker_stacks.index(stack)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.complain(f"{report.nodeid} could not be collected")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        case = self._case(report)
        self._cases[case.id] = min(self._cases.get(case.id, case), case, key=_rank)

    def _case(self, report: pytest.TestReport) -> Case:
        facts = dict(getattr(report, "infercts", {}))
        skipped_as = facts.pop("skipped_as", Outcome.SKIPPED)
        crashed = facts.pop("crashed", False)
        if (operation := facts.get("operation")) and not report.skipped:
            named = self._run.backend.entry_points.get(operation, ())
            self._kernels[operation].update(facts.get("kernels", ()), named)
        outcome, reason = Outcome.PASSED, None
        if report.skipped:
            outcome, facts = skipped_as, {"operation": facts.get("operation")}
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            reason = reason.removeprefix("Skipped: ")
        elif report.failed:
            outcome, reason = Outcome.CRASHED if crashed else Outcome.FAILED, _text_of(report)
        fields = {"id": report.nodeid, "outcome": outcome, "reason": reason, **facts}
        fields["stack"] = self._stack_of.get(getattr(report, "node", None), 0)
        return msgspec.convert({**fields, "seconds": round(report.duration, 3)}, Case)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        interrupts.ignore()
        # Saved before the workers are waited for, since a cancelled job is soon killed.
        lines, status = self._conclude(session, exitstatus)
        try:
            yield  # pytest's own summary first, so that the verdict is the last thing said
            self._say(lines)
            session.exitstatus = status
        finally:
            interrupts.restore()

    def _conclude(self, session: pytest.Session, status: int) -> tuple[list[str], int]:
        """Writes the result. Returns the closing lines and the exit status."""
        if status == pytest.ExitCode.USAGE_ERROR:
            return [], status
        if status == pytest.ExitCode.INTERRUPTED:
            self.complain(str(session.shouldstop or "the run was interrupted"))
        elif status == pytest.ExitCode.INTERNAL_ERROR:
            self.complain("pytest had an internal error")
        if (unknown := set(self._config.option.case) - self._selected) and not self._problems:
            error = f"ERROR: no case is named {unknown.pop()} in this selection"
            return [error], pytest.ExitCode.USAGE_ERROR
        result = judged(self._gather())
        if result.claims or self._cannot_start:
            status = EXIT_CODES[result.verdict]
        else:
            result = waived(result, [self._run.target.name])
            status = _status_without_a_verdict(result, status)
        lines = summary.closing(result)
        try:
            if folder := self._config.option.result_dir:
                lines += [f"Wrote {path}" for path in write_result(anonymous(result), folder)]
        except InputError as problem:
            return [*lines, f"ERROR: {problem}"], status or EXIT_CODES[Verdict.INCOMPLETE]
        return lines, status

    def _gather(self) -> Result:
        run = self._run
        must_pass = self._config.stash.get(MUST_PASS, None)
        lists_known = run.whole_suite and must_pass is not None
        if must_pass is None:
            must_pass = {case: list(run.claimed) for case in self._selected}
        cases = {}
        for case_id in {*must_pass, *self._selected}:
            absent = Outcome.NOT_RUN if case_id in self._selected else Outcome.DESELECTED
            case = self._cases.get(case_id, Case(id=case_id, outcome=absent))
            cases[case_id] = msgspec.structs.replace(case, targets=must_pass.get(case_id, []))
        if lists_known and self._pin:
            self._pin.mark_missing(cases, run.claimed)
        stack, *others = self._worker_stacks or [self._stack]
        return Result(
            verdict=Verdict.INCOMPLETE,
            suite=self._suite,
            started=self._started.replace(microsecond=0),
            seconds=round(time.monotonic() - self._clock, 1),
            stack=stack,
            other_stacks=others,
            scopes=run.backend.scopes,
            kernels={operation: sorted(seen) for operation, seen in sorted(self._kernels.items())},
            conditions_off=names(run.without),
            whole_suite=lists_known,
            problems=self._problems,
            not_tested=[*NOT_TESTED, *self._needs_of_models()],
            waivers=[WaiverUse(waiver=waiver) for waiver in self._waivers],
            claims=[self._claim(name, stack) for name in run.claimed],
            cases=[cases[case_id] for case_id in sorted(cases)],
        )

    def _needs_of_models(self) -> list[str]:
        return [f"{model.name}: {need}" for model in self._run.models for need in model.untested]

    def _claim(self, name: str, stack: Stack) -> Claim:
        assert self._pin
        claim = Claim(
            target=name,
            arch=None,
            list_version=self._pin.version,
            list_digest=self._pin.digest(name),
        )
        if target := self._run.targets.get(name):
            claim.arch = target.arch
            if not stack.device or stack.device.arch != target.arch:
                claim.only_on_silicon = list(target.only_on_silicon)
        return claim


def _status_without_a_verdict(result: Result, status: int) -> int:
    """pytest's own, but for waivers, and for lost workers where no case failed."""
    if any(use.status is WaiverStatus.EXPIRED for use in result.waivers):
        return pytest.ExitCode.TESTS_FAILED
    if result.problems:
        return status or pytest.ExitCode.INTERRUPTED
    excused = [case.is_excused for case in result.cases if case.outcome.is_failure]
    return pytest.ExitCode.OK if excused and all(excused) else status


def _text_of(report: pytest.TestReport) -> str:
    """Without the line in which xdist names its worker's interpreter."""
    return report.longrepr if isinstance(report.longrepr, str) else report.longreprtext


def _rank(case: Case) -> tuple[int, bool]:
    worst = _WORST_FIRST.index(case.outcome) if case.outcome in _WORST_FIRST else len(_WORST_FIRST)
    return worst, case.evidence is Evidence.SILICON
