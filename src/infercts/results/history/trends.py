"""Finds what changes over many nights: drifts, and cases that come and go."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infercts.results.compare import grown_margin
from infercts.results.history.cards import Card
from infercts.results.history.runs import ABSENT, FAILED, IDLE, PASSED

LEAST_RUNS, _LONGEST_WINDOW = 15, 14
_LEAST_SLOWDOWN = 1.03
_STANDARD_ERRORS = 7  # so many, since tens of thousands of series are searched
Numbers = NDArray[Any]


@dataclass(frozen=True)
class Drift:
    case: int
    is_time: bool  # or else the share of its error bound
    before: float
    after: float
    since: int  # the last run of the stretch that `before` is from
    step: int | None  # the run that brought most of it at once, if one did

    @property
    def growth(self) -> float:
        return self.after / max(self.before, 1e-3)


def drifts(table: Numbers, *, is_time: bool) -> Iterator[Drift]:
    """Compares each case's latest runs with its best earlier stretch of as many."""
    for case in np.flatnonzero(np.isfinite(table).sum(0) >= LEAST_RUNS):
        runs = np.flatnonzero(np.isfinite(column := table[:, case]))
        values = column[runs].astype(np.float64)
        size = min(len(values) // 3, _LONGEST_WINDOW)
        skipped = len(values) % size
        stretches = np.sort(values[skipped:].reshape(-1, size))
        medians = (stretches[:, size // 2] + stretches[:, (size - 1) // 2]) / 2
        best = int(medians[:-1].argmin())
        before, after = float(medians[best]), float(medians[-1])
        if not (after > before * _LEAST_SLOWDOWN if is_time else grown_margin(before, after)):
            continue
        start = skipped + best * size
        if _stands_out(values, stretches[best], stretches[-1], after - before):
            step = _step(values[start:], after - before)
            at = None if step is None else int(runs[start + step])
            yield Drift(int(case), is_time, before, after, int(runs[start + size - 1]), at)


def _stands_out(values: Numbers, early: Numbers, late: Numbers, shift: float) -> bool:
    """Noise is judged from one run to the next, which neither a drift nor one step inflates."""
    jumps = np.sort(np.abs(np.diff(values)))[:-1]
    noise = float(jumps.mean()) * math.sqrt(math.pi) / 2
    spare = len(late) // 7  # each stretch is sorted, and may have this many odd runs
    is_apart = late[spare] > early[-1 - spare]
    return bool(is_apart) and shift > _STANDARD_ERRORS * 1.25 * noise * math.sqrt(2 / len(late))


def _step(values: Numbers, shift: float) -> int | None:
    sums = np.cumsum(values - values.mean())[:-1]
    at = int(sums.argmin()) + 1
    jump = np.median(values[at : at + 3]) - np.median(values[max(at - 3, 0) : at])
    return at if jump > 0.7 * shift else None


@dataclass(frozen=True)
class Unsteady:
    case: int
    what: str
    states: Numbers
    rank: int


def unsteady(card: Card) -> Iterator[Unsteady]:
    """The cases that failed at some time, or that stopped running."""
    table = card.table("states", ABSENT)
    ran = (table == PASSED) | (table == FAILED)
    finished = [
        n for n, run in enumerate(card.runs) if ran[n].any() and run.verdict != "incomplete"
    ]
    stopped = ran.any(0) & ~ran[(finished or [0])[-1] :].any(0)
    for case in np.flatnonzero((table == FAILED).any(0) | stopped):
        runs = np.flatnonzero(ran[:, case])
        failed = table[runs, case] == FAILED
        turns = np.flatnonzero(failed[1:] != failed[:-1]) + 1
        since = card.runs[runs[turns[-1] if len(turns) else 0]].night
        if stopped[case]:
            gone = "has not run" if table[-1, case] == IDLE else "has not been on the list"
            rank, what = 2, f"{gone} since {card.runs[runs[-1]].night}"
        elif int(failed[0]) + int(failed[turns].sum()) > 1:
            rank, what = 0, f"comes and goes: it failed in {failed.sum()} of {len(runs)} runs"
        elif failed[-1]:
            rank, what = 1, f"has failed since {since}"
        else:
            rank, what = (
                3,
                f"failed in {failed.sum()} of {len(runs)} runs, and has passed since {since}",
            )
        yield Unsteady(int(case), what, table[:, case].copy(), rank)
