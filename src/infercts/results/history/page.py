"""Lays the history out. Like the report, it has no script and fetches nothing."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import groupby

import numpy as np

from infercts.results.history.cards import Card, cards_of
from infercts.results.history.runs import FAILED, PASSED, Run, Runs
from infercts.results.history.trends import LEAST_RUNS, Drift, Numbers, drifts, unsteady
from infercts.results.privacy import anonymous_text
from infercts.results.records import Verdict
from infercts.results.report import template
from infercts.results.text import one_line, printable

GENERATOR = '<meta name="generator" content="infercts history">'
_MOST_DRIFTS, _MOST_CASES, _MOST_PLOTS, _MOST_MARKS = 24, 60, 60, 40
_LEFT, _WIDE, _TOP, _HIGH = 50, 244, 8, 76  # of a plot's area
_STRIP = 1000


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    lines: list[str]  # points of polylines
    low: str
    high: str
    marks: list[tuple[float, str]]  # where the stack changed, and how


@dataclass
class Row:
    """What the page shows of one card."""

    card: Card
    nights: list[tuple[float, str, str]] = field(default_factory=list)  # x, style, tooltip
    marks: list[tuple[float, str]] = field(default_factory=list)
    times: list[Plot] = field(default_factory=list)
    margins: list[Plot] = field(default_factory=list)


class History:
    def __init__(self, found: Runs) -> None:
        self.found, self._ids = found, list(found.ids)
        self.first = min(run.night for run in found.runs)
        self.last = max(run.night for run in found.runs)
        self.days = (self.last - self.first).days + 1
        self.drifts: list[tuple[float, str, Plot]] = []  # growth, a sentence, and its plot
        self.cases: list[tuple[int, str, str, str, list[tuple[float, float, str]]]] = []
        self.drift_count = self.case_count = 0
        self.rows = [self._row(card) for card in cards_of(found)]
        self.drifts = sorted(self.drifts, key=lambda it: -it[0])[:_MOST_DRIFTS]
        self.cases = sorted(self.cases, key=lambda it: it[:3])[:_MOST_CASES]

    def as_html(self) -> str:
        page = template("history.html").render(
            history=self,
            night=min(_STRIP / self.days, 40),
            least_runs=LEAST_RUNS,
            left_out=[anonymous_text(problem) for problem in self.found.left_out],
        )
        return printable(page)

    def summary(self) -> list[str]:
        runs = sum(len(row.card.runs) for row in self.rows)
        lines = [f"Runs from {self.first} to {self.last}: {runs}"]
        lines += [f"  {row.card.name}: last {_verdict(row.card.runs[-1])}" for row in self.rows]
        lines.append(f"Cases that failed or stopped running: {self.case_count}")
        lines.append(f"Times and error margins that grew: {self.drift_count}")
        lines += [f"  {sentence}" for _, sentence, _ in self.drifts[:5]]
        return ["  " * line.startswith(" ") + one_line(line) for line in lines]

    def x(self, night: date) -> float:
        """In a strip of nights."""
        return round((night - self.first).days * min(_STRIP / self.days, 40), 1)

    def ticks(self) -> list[date]:
        apart = -(-self.days // 10) if self.days > 25 else 3
        return [self.first + timedelta(days) for days in range(0, self.days, apart)]

    def _row(self, card: Card) -> Row:
        row = Row(card, marks=[(self.x(card.runs[n].night), it) for n, it in card.changes.items()])
        for night, own in groupby(card.runs, key=lambda run: run.night):
            runs = list(own)
            worst = min(runs, key=lambda run: (run.verdict or Verdict.REHEARSAL).rank)
            said = [
                f"{_verdict(run)}, {np.count_nonzero(run.states == FAILED)} failed ({run.name})"
                for run in runs
            ]
            style = worst.verdict.value if worst.verdict else "none"
            row.nights.append((self.x(night), style, "\n".join([str(night), *said])))
        self._add_cases(card)
        times, margins = card.table("times", np.nan), card.table("margins", np.nan)
        self._add_drifts(card, times, is_time=True)
        self._add_drifts(card, margins, is_time=False)
        for case in np.flatnonzero(np.isfinite(times).any(0))[:_MOST_PLOTS]:
            row.times.append(self._plot(card, self._name(case), "", [times[:, case]], is_time=True))
        by_operation = defaultdict(list)
        for case in np.flatnonzero(np.isfinite(margins).any(0)):
            by_operation[self.found.operations.get(int(case), "other")].append(case)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # a run may have none of them
            for name, cases in sorted(by_operation.items())[:_MOST_PLOTS]:
                series = [np.nanmax(margins[:, cases], 1), np.nanmean(margins[:, cases], 1)]
                row.margins.append(self._plot(card, name, "", series, is_time=False))
        return row

    def _name(self, case: int) -> str:
        return self._ids[case].rpartition("::")[2]

    def _add_cases(self, card: Card) -> None:
        found = sorted(unsteady(card), key=lambda it: it.rank)
        self.case_count += len(found)
        for it in found[:_MOST_CASES]:
            stretches, number = [], 0
            for state, same in groupby(it.states):
                start, number = number, number + len(list(same))
                begin, end = card.runs[start].night, card.runs[number - 1].night + timedelta(1)
                if style := {PASSED: "conformant", FAILED: "nonconformant"}.get(state):
                    stretches.append((self.x(begin), round(self.x(end) - self.x(begin), 1), style))
            stretches.sort(key=lambda stretch: stretch[2])  # failures are drawn on top
            self.cases.append((it.rank, self._ids[it.case], card.name, it.what, stretches))

    def _add_drifts(self, card: Card, table: Numbers, *, is_time: bool) -> None:
        found = sorted(drifts(table, is_time=is_time), key=lambda drift: -drift.growth)
        self.drift_count += len(found)
        for drift in found[:_MOST_DRIFTS]:
            note, case = f"{card.name}: {_described(card, drift)}", drift.case
            plot = self._plot(card, self._ids[case], note, [table[:, case]], is_time=is_time)
            self.drifts.append((drift.growth, f"{self._name(case)} on {note}", plot))

    def _plot(
        self, card: Card, title: str, note: str, series: list[Numbers], *, is_time: bool
    ) -> Plot:
        days = np.array([(run.night - self.first).days for run in card.runs])
        xs = _LEFT + days * _WIDE / max(self.days - 1, 1)
        low, high = float(np.nanmin(series)), float(np.nanmax(series))
        # At least a tenth, so that noise does not fill the plot.
        spare = max(0.1 * (high if is_time else 1) - (high - low), 0) / 2
        low, high = max(low - spare, min(low, 0)), high + spare
        if series[1:]:  # an operation's margins
            low, high = 0, 1
        lines = []
        for values in series:
            known = np.isfinite(values)
            ys = _TOP + (high - values[known]) / (high - low) * _HIGH
            points = [
                f"{x:.1f},{y:.0f}" for x, y in zip(xs[known].tolist(), ys.tolist(), strict=True)
            ]
            lines.append(" ".join(points[:1] + points))  # so that a single run is a dot
        changes = list(card.changes.items())[-_MOST_MARKS:]
        marks = [(round(float(xs[n]), 1), f"{card.runs[n].night}: {it}") for n, it in changes]
        return Plot(title, note, lines, _shown(low, is_time), _shown(high, is_time), marks)


def _verdict(run: Run) -> str:
    return run.verdict.value if run.verdict else "no verdict"


def _shown(value: float, is_time: bool) -> str:
    return f"{value:.{0 if value >= 100 else 1}f} µs" if is_time else f"{value:.0%}"


def _described(card: Card, drift: Drift) -> str:
    before, after = (_shown(value, drift.is_time) for value in (drift.before, drift.after))
    size = f"(+{drift.growth - 1:.0%})" if drift.is_time else "of its error bound"
    if drift.step is None:
        return f"from {before} to {after} {size}, gradually after {card.runs[drift.since].night}"
    change = card.changes.get(drift.step)
    beside = f"with {change}" if change else "with no change in the stack"
    return f"from {before} to {after} {size}, mostly on {card.runs[drift.step].night}, {beside}"
