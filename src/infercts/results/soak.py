"""What a soak's results come to: rates of wrong results and errors, and speed that sags."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median, median_low

from infercts.results.records import Case, FailureKind, Result
from infercts.results.text import card_of, one_line

_LEAST_SLOWDOWN = 1.1


def _by_operation(result: Result) -> dict[str, list[Case]]:
    """In the order of their laps."""
    grouped = defaultdict(list)
    for case in sorted(result.cases, key=lambda case: case.figures.get("lap", 0)):
        if case.operation and case.reached_backend:
            grouped[case.operation].append(case)
    return grouped


def _total(cases: Sequence[Case], figure: str) -> int:
    return round(sum(case.figures.get(figure, 0) for case in cases))


def _counts(cases: Sequence[Case]) -> tuple[int, int]:
    """Wrong results, and errors. A case that failed before or after its launches counts once."""
    failed = [case for case in cases if case.outcome.is_failure]
    errors = sum(case.failure is not FailureKind.WRONG_RESULT for case in failed)
    wrong = (
        max(case.figures.get("wrong", 0), case.failure is FailureKind.WRONG_RESULT)
        for case in failed
    )
    return round(sum(wrong)), errors


def _rate(count: int, launches: int) -> str:
    return f"{count:,} (1 in {launches / count:,.0f})" if launches >= count > 0 else f"{count:,}"


def _times(cases: Sequence[Case]) -> list[float]:
    """A failed case has timed only some of its shapes."""
    passed = (case for case in cases if not case.outcome.is_failure)
    return [time for case in passed if (time := case.figures.get("launch_microseconds"))]


def _slowdown(cases: Sequence[Case]) -> float | None:
    """The time of the last third of the laps, over that of the first."""
    times = _times(cases)
    third = max(1, len(times) // 3)
    return median(times[-third:]) / median(times[:third]) if len(times) > 1 else None


def _table(result: Result) -> list[str]:
    rows = [("operation", "launches", "wrong results", "errors", "time, last laps to first")]
    for operation, cases in sorted(_by_operation(result).items()):
        launches, slowdown = _total(cases, "launches"), _slowdown(cases)
        rates = (_rate(count, launches) for count in _counts(cases))
        change = "not timed" if slowdown is None else f"{slowdown - 1:+.0%}"
        change += ", which sags" * ((slowdown or 0) > _LEAST_SLOWDOWN)
        rows.append((operation, f"{launches:,}", *rates, change))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _odd_ones(results: Mapping[str, Result]) -> Iterator[str]:
    """Among cards of one model. A kernel's own fault shows on most of them."""
    peers: defaultdict[tuple[str, str], dict[str, list[Case]]] = defaultdict(dict)
    for card, result in results.items():
        model = result.stack.device.model if result.stack.device else "cpu"
        for operation, cases in _by_operation(result).items():
            peers[model, operation][card] = cases
    for (_, operation), cards in sorted(peers.items()):
        failing = [card for card, cases in cards.items() if any(_counts(cases))]
        for card in failing if 2 * len(failing) <= len(cards) else ():
            yield f"{card} stands out: {operation} fails there, and passes on others"
        times = {card: median(found) for card, cases in cards.items() if (found := _times(cases))}
        for card, time in times.items():
            if (slowdown := time / median_low(times.values())) > _LEAST_SLOWDOWN:
                yield f"{card} stands out: {operation} takes {slowdown - 1:.0%} longer there"


def as_lines(results: Mapping[str, Result]) -> list[str]:
    lines = []
    for card, result in results.items():
        lines += ["", one_line(": ".join(filter(None, [card, card_of(result)]))), *_table(result)]
        lines += [f"  {one_line(line)}" for line in result.health_lines() + result.reasons]
    if len(results) > 1:
        lines += ["", *(list(_odd_ones(results)) or ["No card stands out."])]
    return lines
