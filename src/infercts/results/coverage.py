"""How many combinations of each operation's classes the crossings that passed have held."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

from infercts.results.records import Case, Combinations, Coverage, Outcome


def coverage_of(cases: Iterable[Case]) -> dict[str, Coverage]:
    """For each operation of which a crossing ran."""
    crossings = defaultdict(list)
    for case in cases:
        if case.crossed and case.operation:
            crossings[case.operation].append(case)
    return {operation: _coverage(ran) for operation, ran in sorted(crossings.items())}


def _coverage(crossings: list[Case]) -> Coverage:
    # Cards of one run may differ in what they have, such as fp8.
    possible = max((case.crossed for case in crossings if case.crossed), key=lambda x: x.triples)
    rows = [sorted(case.traits.items()) for case in crossings if case.outcome is Outcome.PASSED]
    main = [[trait for trait in row if trait[0] in possible.main_axes] for row in rows]
    held = Combinations(
        pairs=_distinct(rows, 2),
        main_triples=_distinct(main, 3),
        triples=_distinct(rows, 3),
        main_axes=possible.main_axes,
    )
    return Coverage(passed=len(rows), held=held, possible=possible)


def _distinct(rows: list[list[tuple[str, str]]], size: int) -> int:
    return len({classes for row in rows for classes in combinations(row, size)})


def shares(coverage: Coverage) -> list[str]:
    """Of the pairs, the main triples and all triples. Rounded down, so that 100% means all."""
    counts = [(x.pairs, x.main_triples, x.triples) for x in (coverage.held, coverage.possible)]
    return [f"{100 * held // most}%" if most else "-" for held, most in zip(*counts, strict=True)]


def coverage_lines(coverages: dict[str, Coverage]) -> list[str]:
    width = max(map(len, coverages), default=0) + 1
    form = "{} of pairs, {} of main triples, {} of all triples"
    lines = [
        f"  {name + ':':{width}} {form.format(*shares(coverage))} ({coverage.passed} passed)"
        for name, coverage in coverages.items()
    ]
    return ["Combinations of input classes that passing crossings cover:", *lines] if lines else []
