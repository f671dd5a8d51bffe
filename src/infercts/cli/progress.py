"""Shows a run as it goes: a bar in a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from rich import progress as bars

from infercts.cli.suite_process import SuiteProcess
from infercts.results.journal import Event, Finished, Notice, Planned
from infercts.results.records import Outcome
from infercts.results.text import printable

_LINE_SECONDS = 30
_MOST_FAILURES = 50


class Progress:
    def __init__(self, labels: Mapping[SuiteProcess, str]) -> None:
        self._labels, self._failures = labels, 0
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(compact=True),
            bars.TextColumn("left"),
            speed_estimate_period=600,
            transient=True,
            disable=not sys.stdout.isatty() or any(it.job.shows_output for it in labels),
        )
        self._tasks: dict[SuiteProcess, bars.Task] = {}
        self._waiting: dict[SuiteProcess, set[str]] = {}
        self._last_line = dict.fromkeys(labels, time.monotonic())

    def __enter__(self) -> "Progress":
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def show(self, process: SuiteProcess, event: Event) -> None:
        match event:
            case Notice(text) if len(self._labels) == 1:
                self._say(process, text)
            case Planned(cases):
                selected = {case.id for case in cases if case.outcome is Outcome.NOT_RUN}
                waiting = self._waiting[process] = selected - process.journal.finished_before
                self._bars.add_task(self._labels[process], total=len(waiting))
                self._tasks[process] = self._bars.tasks[-1]
                self._say(process, f"Running {len(waiting)} cases")
            case Finished(case):
                if case.outcome.is_failure:
                    self._failures += 1
                    if self._failures <= _MOST_FAILURES:
                        self._say(process, f"{case.outcome.value.upper()} {case.id}")
                if case.id in self._waiting.get(process, ()):
                    self._waiting[process].remove(case.id)
                    self._advance(process)

    def _advance(self, process: SuiteProcess) -> None:
        task = self._tasks[process]
        self._bars.advance(task.id)
        is_due = time.monotonic() - self._last_line[process] > _LINE_SECONDS
        if self._bars.disable and (is_due or task.finished):
            self._last_line[process] = time.monotonic()
            left = (
                f", about {timedelta(seconds=task.time_remaining)} left"
                if task.time_remaining
                else ""
            )
            done = f"{task.completed:.0f} of {task.total:.0f} cases"
            self._say(process, f"[{task.percentage:.0f}%] {done}{left}")

    def _say(self, process: SuiteProcess, text: str) -> None:
        line = printable(": ".join(filter(None, (self._labels[process], text))))
        if not self._bars.disable:
            self._bars.console.print(
                line, markup=False, highlight=False, emoji=False, soft_wrap=True
            )
            return
        with suppress(OSError):  # a closed terminal or pipe must not cost the result
            print(line, flush=True)
