"""Turns what happened in a case into its record. These hooks run wherever cases run."""

import math
import os
import stat
import sys
import warnings
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pytest

from infercts.harness.cases import isolation
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.diagnosis import describe_error
from infercts.harness.cases.rig import CaseFailure, Rig
from infercts.harness.session.rerun import rerun_command
from infercts.harness.session.run import RUN
from infercts.results.journal import Finished, as_line
from infercts.results.records import Case, Evidence, FailureKind, Outcome
from infercts.results.text import bounded

RIG = pytest.StashKey[Rig]()
_FIRST_FAILURE = pytest.StashKey[tuple[str, FailureKind]]()
_MOST_OUTPUT = 4000  # characters or bytes, of one stream in one phase


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    try:
        yield
    finally:
        if item.config.option.capture == "fd":
            for stream in sys.stdout, sys.stderr:
                with suppress(AttributeError, ValueError):  # the backend may have replaced it
                    stream.flush()
            _shorten(1)
            _shorten(2)


def _shorten(descriptor: int) -> None:
    """Cuts the middle out of pytest's capture file, before pytest reads it all into memory."""
    status, half = os.fstat(descriptor), _MOST_OUTPUT // 2
    if stat.S_ISREG(status.st_mode) and not status.st_nlink and status.st_size > _MOST_OUTPUT:
        end = os.pread(descriptor, half - 100, status.st_size - half + 100)
        os.ftruncate(descriptor, half)
        os.lseek(descriptor, 0, os.SEEK_END)
        os.write(descriptor, b"\n[... %d bytes left out ...]\n" % (status.st_size - 2 * half) + end)


@pytest.hookimpl(tryfirst=True)
def pytest_warning_recorded(warning_message: warnings.WarningMessage) -> None:
    if (text := bounded(str(warning_message.message), _MOST_OUTPUT)) != str(
        warning_message.message
    ):
        warning_message.message = text


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """The record follows from the call itself, whatever another plugin makes of its report."""
    raised = call.excinfo  # before anyone can try again
    report = yield
    report.sections = [(name, bounded(text, _MOST_OUTPUT)) for name, text in report.sections]
    run, rig = item.config.stash[RUN], item.stash.get(RIG, None)
    is_selftest = bool(item.get_closest_marker("selftest"))
    case = Case(id=item.nodeid, outcome=Outcome.PASSED, seconds=round(call.duration, 3))
    case.operation = rig.operation if rig and not is_selftest else None
    is_skip = raised and raised.errisinstance((pytest.skip.Exception, pytest.xfail.Exception))
    if raised and not is_skip:
        item.stash.setdefault(_FIRST_FAILURE, _account(item, raised, report))
    if (raised and not is_skip) or (call.when == "call" and _FIRST_FAILURE in item.stash):
        text, case.failure = item.stash[_FIRST_FAILURE]
        case.outcome, case.reason, report.outcome = Outcome.FAILED, text, "failed"
        vars(report).pop("wasxfail", None)
        _add_facts(case, item, rig)
        if not is_selftest:
            case.example = rig.example if rig else None
            if clues := getattr(raised.value, "clues", None) if raised else None:
                case.clues = msgspec.structs.replace(clues, symptom=bounded(clues.symptom))
            case.rerun = rerun_command(run, item.nodeid, *(rig.rerun_options if rig else []))
            case.reason = report.longrepr = f"{item.nodeid}\n{text}\nRerun: {case.rerun}"
            case.output = (
                bounded("".join(text for _, text in report.sections), _MOST_OUTPUT) or None
            )
    elif raised:
        case.outcome = rig.skipped_as if rig and not is_selftest else Outcome.SKIPPED
        case.reason = bounded(str(raised.value), _MOST_OUTPUT)
        case.failure = FailureKind.UNSUPPORTED if case.outcome is Outcome.UNSUPPORTED else None
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], f"Skipped: {case.reason}")
    elif call.when == "call":
        _add_facts(case, item, rig)
        if rig and not rig.backend.called and case.evidence is not Evidence.COMPILED:
            case.operation = None
    else:
        return report
    named = run.backend.entry_points.get(case.operation or "", ())
    kernels = sorted({*rig.kernels, *map(bounded, named)}) if rig and case.reached_backend else []
    report.infercts = as_line(Finished(case, kernels))  # type: ignore[attr-defined]
    return report


def _account(
    item: pytest.Item, raised: pytest.ExceptionInfo[BaseException], report: pytest.TestReport
) -> tuple[str, FailureKind]:
    if isinstance(problem := raised.value, CaseFailure):
        return bounded(str(problem)), problem.kind
    kind = FailureKind.WRONG_RESULT if isinstance(problem, AssertionError) else FailureKind.ERROR
    if any(entry.path == Path(isolation.__file__) for entry in raised.traceback):
        return bounded(describe_error(problem)), FailureKind.ERROR  # the backend raised it
    shown = problem if isinstance(problem, Mismatch) else report.longrepr
    return bounded(str(shown or item.repr_failure(raised))), kind


def _add_facts(case: Case, item: pytest.Item, rig: Rig | None) -> None:
    card = item.config.stash[RUN].machine.card
    case.evidence = rig.evidence if rig else Evidence.CPU
    if rig and case.evidence is Evidence.SILICON and rig.device.type == "cpu":  # a test double
        case.evidence = Evidence.CPU
    if item.get_closest_marker("recorded"):
        case.evidence = Evidence.RECORDED
    if card and case.evidence is Evidence.SILICON:
        case.arch = card.target.arch
    # A case with no rig gives its figures to pytest's `record_property`.
    figures = {name: x for name, x in item.user_properties if isinstance(x, int | float)}
    if rig:
        figures.update(rig.figures)
        case.bound_used, case.traits, case.inputs = rig.bound_used, rig.traits, rig.inputs
        case.crossed, case.group = rig.crossed, rig.group
        case.builds = [
            msgspec.structs.replace(build, problem=build.problem and bounded(build.problem))
            for build in rig.builds
        ]
    # JSON has no NaN, and one would cost the whole result.
    case.figures = {name: float(x) for name, x in figures.items() if math.isfinite(x)}
