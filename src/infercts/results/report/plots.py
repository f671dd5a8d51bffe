"""What the report's plots show. Each is empty where a result has no such figures."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from infercts.results.records import Case, Outcome, WrongMap

_BINS, _MOST_BARS, _MOST_POINTS = 20, 60, 1500


@dataclass(frozen=True)
class Histogram:
    operation: str
    counts: list[int]  # in equal bins from none of the bound to all of it
    worst: Case


@dataclass(frozen=True)
class Speed:
    case: Case
    microseconds: float
    noise: float
    share: float  # the floor over the time


@dataclass(frozen=True)
class Point:
    case: Case
    logged: float
    estimated: float
    x: float  # from 0 to 1, on a logarithmic axis
    error: float  # as a share of what was logged


@dataclass(frozen=True)
class Scatter:
    points: list[Point]  # the least exact first
    count: int
    ticks: dict[float, float]  # MiB to x
    reach: float  # of the error's axis, either way


def _figures(case: Case, *names: str) -> list[float]:
    """Empty unless it has them all, and each could be drawn."""
    values = [case.figures.get(name, math.nan) for name in names]
    return values if all(1e-9 < value < 1e15 for value in values) else []


def margins(cases: Iterable[Case]) -> list[Histogram]:
    by_operation = defaultdict(list)
    for case in cases:
        if case.outcome is Outcome.PASSED and (share := case.bound_used) is not None and share >= 0:
            by_operation[case.operation or "other"].append((min(share, 1.0), case))
    histograms = []
    for operation, shares in sorted(by_operation.items()):
        counts = [0] * _BINS
        for share, _ in shares:
            counts[min(int(share * _BINS), _BINS - 1)] += 1
        histograms.append(Histogram(operation, counts, max(shares, key=lambda pair: pair[0])[1]))
    return histograms


def speeds(cases: Iterable[Case]) -> list[Speed]:
    """Those furthest from their floor."""
    timed = [
        Speed(case, found[0], case.figures.get("noise_microseconds", 0), found[1] / found[0])
        for case in cases
        if (found := _figures(case, "microseconds", "floor_microseconds"))
    ]
    return sorted(timed, key=lambda speed: speed.share)[:_MOST_BARS]


def memory(cases: Iterable[Case]) -> Scatter | None:
    """Errors, since estimates drawn against logs would all lie on the diagonal."""
    sizes = [
        (case, found) for case in cases if (found := _figures(case, "logged_mib", "estimated_mib"))
    ]
    if not sizes:
        return None
    powers = [math.log10(logged) for _, (logged, _) in sizes]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    points = [
        Point(case, logged, estimated, (power - low) / (high - low), estimated / logged - 1)
        for power, (case, (logged, estimated)) in zip(powers, sizes, strict=True)
    ]
    points.sort(key=lambda point: -abs(point.error))
    ticks = {10.0**power: (power - low) / (high - low) for power in range(low, high + 1)}
    reach = max(math.ceil(abs(points[0].error) * 100), 1) / 100
    return Scatter(points[:_MOST_POINTS], len(points), ticks, reach)


def extent(wrong: WrongMap) -> tuple[int, int]:
    """Rows and columns. A vector is one row."""
    rows, *others = wrong.shape if wrong.shape[1:] else [1, *wrong.shape]
    return rows, math.prod(others)


def runs(band: str) -> list[tuple[int, int, str]]:
    """The start, length and mark of each stretch of wrong cells."""
    return [(run.start(), len(run[0]), run[0][0]) for run in re.finditer(r"\++|#+", band)]
