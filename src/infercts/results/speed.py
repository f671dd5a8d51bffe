"""Times from earlier results, which `perf` cases are compared with."""

from pathlib import Path

from infercts.errors import InputError
from infercts.results.reading import find_results, read_result
from infercts.results.records import Outcome

SHIPPED = "measurements"
# By model of card, and then by case: its figures.
Records = dict[str, dict[str, dict[str, float]]]


def read_records(root: Path, baseline: Path | None, backend: str) -> Records:
    """The user's baseline takes the place of the shipped records. The newest time counts."""
    results = [read_result(path) for path in find_results(baseline or root / SHIPPED)]
    records: Records = {}
    for result in sorted(results, key=lambda result: result.started.timestamp()):
        for case in result.cases:
            stack = result.all_stacks[case.stack]
            is_timed = case.outcome is Outcome.PASSED and case.figures.get("microseconds", 0) > 0
            if is_timed and stack.device and stack.backend == backend:
                records.setdefault(stack.device.model, {})[case.id] = case.figures
    if baseline and not records:
        raise InputError(
            f"{baseline}: it holds no time of the backend {backend}; `infercts bench --out` "
            "writes a result that does"
        )
    return records


def kernel_time(figures: dict[str, float]) -> float | None:
    """A case's time, unless it is too near an empty launch's to be compared with another.

    In results of earlier releases, a kernel that does next to nothing has either 0.7 µs or 1.0.
    """
    took = figures.get("microseconds")
    return took if took and took >= 2 * figures.get("launch_microseconds", 0) else None
