"""Turns the session into events: for the command that started it, or for pytest's own verdict."""

import os
import re
import shlex
import time
from collections.abc import Generator
from datetime import datetime, timezone
from typing import Any

import msgspec
import pytest

from infercts.harness.cases import health
from infercts.harness.cases.diagnosis import names
from infercts.harness.session import events, interrupts
from infercts.harness.session.asking import QUICK_TIER
from infercts.harness.session.options import PRIVATE
from infercts.harness.session.rerun import rerun_command
from infercts.harness.session.run import RUN
from infercts.harness.workers.containment import PLAN
from infercts.harness.workers.fleet import Fleet
from infercts.provenance import suite_identity
from infercts.results import summary
from infercts.results.harness_error import write_harness_error
from infercts.results.journal import (
    INTERRUPTED,
    Began,
    Broke,
    Event,
    Examined,
    Finished,
    Joined,
    Journal,
    Notice,
    Opened,
    Planned,
    Problem,
    decode_event,
)
from infercts.results.must_pass import read_pin
from infercts.results.records import (
    NOT_TESTED,
    Case,
    Device,
    FailureKind,
    Health,
    Model,
    Outcome,
    Result,
    Stack,
    Verdict,
    WaiverUse,
)
from infercts.results.text import bounded
from infercts.results.verdict import exit_status
from infercts.results.waivers import read_waivers
from infercts.targets import PORTABLE
from infercts.targets.detect import how_to_add


class Recorder:
    def __init__(self, config: pytest.Config, fleet: Fleet, notices: list[str]) -> None:
        self._config, self._run, self._fleet = config, config.stash[RUN], fleet
        self._clock = time.monotonic()
        self._pin = read_pin(config.rootpath) if self._run.claimed else None
        self._problems = list(dict.fromkeys(fleet.problems))
        # Workers say for themselves what keeps them from starting.
        if not fleet.workers and not fleet.problems and (obstacle := self._run.obstacle()):
            self._problems.append(obstacle)
        self._cannot_start = bool(self._problems) and not fleet.workers
        self._notices = self._own_notices() + fleet.notices + notices
        self._journal = Journal(self._opening())
        self._stacks: list[Stack] = []
        self._stack_of: dict[Any, int] = {}  # by node
        self._examined: dict[str, tuple[Device, Health]] = {}  # by card
        self._is_planned = False
        events.send(Opened(self._journal.header))

    def _opening(self) -> Result:
        run, option, stack = self._run, self._config.option, self._run.stack()
        waivers = option.waivers and read_waivers(
            option.waivers.expanduser(), [*run.targets, PORTABLE]
        )
        archs = [stack.device.arch] if stack.device else []
        claims = [self._pin.claim(name, run.targets, archs) for name in run.claimed if self._pin]
        return Result(
            verdict=Verdict.INCOMPLETE,
            claims=[] if run.shard else claims,
            shard=run.shard and msgspec.structs.replace(run.shard, claims=claims),
            suite=suite_identity(self._config.rootpath),
            started=datetime.now(timezone.utc).replace(microsecond=0),
            seconds=0,
            command=option.command or "pytest",
            selection=msgspec.structs.replace(
                run.selection,
                targets=[*run.named] or [run.target.name],
                own_cases=[case.label for case in run.files.own_cases],
            ),
            options=_recorded_options(self._config),
            models=[
                Model(name=it.name, digest=it.digest, shapes=msgspec.to_builtins(it))
                for it in run.models
            ],
            stack=stack,
            scopes=run.backend.scopes,
            conditions_off=names(run.without),
            whole_suite=False,
            problems=[],
            not_tested=[
                *NOT_TESTED,
                *(f"{m.name}: {need}" for m in run.models for need in m.untested),
            ],
            waivers=[WaiverUse(waiver=waiver) for waiver in waivers or ()],
            cases=[],
        )

    def _own_notices(self) -> list[str]:
        run, machine = self._run, self._run.machine
        if machine.card and machine.card.target.name == PORTABLE:
            return how_to_add(machine.card).splitlines()
        if run.config.option.quick_without_gpu and run.selection.markers == QUICK_TIER:
            return summary.quick_rehearsal(run.named)
        return []

    def _record(self, event: Event) -> None:
        if events.is_connected():
            events.send(event)
        elif isinstance(event, Notice):
            if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
                terminal.write_line(event.text)
        else:
            self._journal.add(event)

    def _say(self, lines: list[str]) -> None:
        for line in lines:
            self._record(Notice(line))

    def complain(self, problem: str) -> None:
        self._record(Problem(bounded(problem)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None]:
        interrupts.hold()  # pytest finishes no session that has not fully started
        # Not pytest_report_header, which -q hides.
        self._say(summary.opening(self._journal.header.stack) + self._notices)
        for problem in self._problems:
            self.complain(problem)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        interrupts.allow()
        return True if self._cannot_start else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool | None:
        return True if self._cannot_start else None

    def pytest_collection_finish(self) -> None:
        if PLAN in self._config.stash:
            self._join(self._journal.header.stack)
            self._plan(self._config.stash[PLAN])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        status = node.slot.status
        stack = msgspec.convert(status.stack | {"host": node.slot.worker.label}, Stack)
        if stack not in self._stacks:
            self._stacks.append(stack)
            self._join(stack)
            self._say([] if stack == self._journal.header.stack else summary.opening(stack))
        self._stack_of[node] = self._stacks.index(stack)
        if status.plan:
            self._plan(msgspec.json.decode(status.plan, type=Planned))

    def _join(self, stack: Stack) -> None:
        self._record(Joined(stack))
        if (device := stack.device) and not stack.host and (before := health.readings(device)):
            card = Health(card=device.id or device.pci or device.name, before=before)
            self._examined[card.card] = device, card
            self._record(Examined(card))

    def _plan(self, plan: Planned) -> None:
        if self._is_planned:
            return
        self._is_planned = True
        if plan.unknown_cases:
            raise pytest.UsageError(f"no case is named {plan.unknown_cases[0]} in this selection")
        cases = {case.id: case for case in plan.cases}
        falls_back = self._run.machine.unusable_driver and self._config.option.command != "compile"
        is_here = not any(worker.host for worker in self._fleet.workers)
        if falls_back and is_here and not all(case.host_only for case in plan.cases):
            self.complain(self._run.driver_problem())
        if plan.whole_suite and self._pin:
            self._pin.mark_missing(cases, self._run.claimed)
        self._record(msgspec.structs.replace(plan, cases=list(cases.values())))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            cause = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
            self.complain(f"{report.nodeid} could not be collected: {cause}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if not self._fleet.workers and events.is_connected():
            rerun = rerun_command(self._run, nodeid)
            crashed = {"outcome": Outcome.CRASHED, "failure": FailureKind.CRASH, "rerun": rerun}
            self._record(Began(Case(id=nodeid, **crashed)))  # type: ignore[arg-type]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if line := getattr(report, "infercts", None):
            finished = decode_event(line)
            assert isinstance(finished, Finished)
            finished.case.stack = self._stack_of.get(getattr(report, "node", None), 0)
            self._record(finished)

    def pytest_internalerror(self, excrepr: object) -> None:
        if not events.is_connected():
            self._record(Broke(bounded(str(excrepr))))
            self._say([write_harness_error(bounded(str(excrepr)), self._journal.header, None)])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        interrupts.ignore()
        for device, card in self._examined.values():
            self._record(Examined(msgspec.structs.replace(card, after=health.readings(device))))
        if exitstatus == pytest.ExitCode.INTERRUPTED:
            self.complain(str(session.shouldstop or INTERRUPTED))
        try:
            yield  # pytest's own summary first, so that the verdict is the last thing said
            option = self._config.option
            is_dry = option.collectonly or option.setuponly or option.setupplan
            if not (events.is_connected() or is_dry or exitstatus == pytest.ExitCode.USAGE_ERROR):
                result = self._journal.result(time.monotonic() - self._clock)
                self._say(summary.failures_in_short(result) + summary.closing(result))
                session.exitstatus = self._status(result, exitstatus)
        finally:
            interrupts.restore()

    def _status(self, result: Result, pytests: int) -> int:
        """With no claim pytest's own stands, unless it is a false green or a waiver applies."""
        if result.claims or self._cannot_start or pytests == pytest.ExitCode.OK:
            return exit_status(result)
        is_excused = any(case.is_excused for case in result.cases)
        return (
            exit_status(result)
            if is_excused and pytests == pytest.ExitCode.TESTS_FAILED
            else pytests
        )


def _recorded_options(config: pytest.Config) -> list[str]:
    """Without the suite's own location, and without the addresses of other hosts."""
    given = list(map(str, config.invocation_params.args))
    given = given[given.index("no:cacheprovider") + 1 :] if config.option.command else given
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *given]
    return [
        bounded(re.sub(r"\bssh=.*", "ssh=...", word).replace(f"{config.rootpath}{os.sep}", ""))
        for word in words
        if not word.startswith(PRIVATE)
    ]
