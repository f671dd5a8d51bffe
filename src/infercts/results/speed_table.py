"""Several backends' times on one card, as Markdown tables or as JSON."""

from typing import Any

import msgspec

from infercts.results.records import Case, Outcome, Result
from infercts.results.speed_groups import Group, groups_of, microseconds_of, timed_cases
from infercts.results.text import printable

FORMAT = 1
_CEILINGS = "launch_microseconds", "read_terabytes_a_second", "bf16_teraflops"


def _ceilings(result: Result) -> dict[str, float]:
    figures = next((case.figures for case in result.cases if _CEILINGS[0] in case.figures), None)
    return {name: figures[name] for name in _CEILINGS} if figures else {}


def as_record(results: list[Result]) -> dict[str, Any]:
    def row(name: str, case: Case) -> dict[str, Any]:
        figures = {key: x for key, x in case.figures.items() if key not in _CEILINGS}
        return {"workload": name, "outcome": case.outcome.value, "reason": case.reason, **figures}

    runs = [
        {
            "commit": result.suite.commit,
            "stack": msgspec.to_builtins(result.stack),
            "ceilings": _ceilings(result),
            "problems": result.problems,
            "workloads": [row(*item) for item in timed_cases(result).items()],
        }
        for result in results
    ]
    return {"format": FORMAT, "runs": runs, "groups": msgspec.to_builtins(groups_of(results))}


def left_undone(result: Result) -> list[str]:
    """Why workloads in the backend's scope have no time."""
    skipped = [item for item in timed_cases(result).items() if item[1].outcome is Outcome.SKIPPED]
    return [*result.problems, *(f"{name} did not run: {case.reason}" for name, case in skipped)]


def _cell(case: Case | None) -> str:
    if not (case and (took := microseconds_of(case))):
        return "WRONG" if case and case.outcome.is_failure else "-"
    star = "" if case.figures["in_a_graph"] else "*"
    return f"{took:.1f} ± {case.figures['noise_microseconds']:.1f}{star}"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _table(rows: list[list[str]]) -> list[str]:
    """Aligned, so that it reads in a terminal too."""
    first, *others = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in others)]

    def line(name: str, *cells: str) -> str:
        right = (cell.rjust(width) for cell, width in zip(cells, others, strict=True))
        return f"| {' | '.join([name.ljust(first), *right])} |"

    return ["", *(line(*row) for row in (rows[0], rule, *rows[1:]))]


def _group_table(group: Group, results: list[Result]) -> list[str]:
    """A peer that has none of the group's workloads gets no column."""
    own, *peers = (
        [result.stack.backend, *(_cell(cases.get(row.workload)) for row in group.workloads)]
        for result, cases in zip(results, map(timed_cases, results), strict=True)
    )
    peers = [column for column in peers if set(column[1:]) != {"-"}]
    columns = [
        [group.name, *(row.workload for row in group.workloads)],
        ["Floor", *(_shown(row.floor_microseconds, ".1f") for row in group.workloads)],
        own,
        ["Of the floor", *(_shown(row.floor_share, ".0%") for row in group.workloads)],
        *peers,
    ]
    if peers:
        columns.append(["Ratio", *(_shown(row.ratio, ".2f") for row in group.workloads)])
    return _table(list(map(list, zip(*columns, strict=True))))


def _summary(groups: list[Group]) -> list[str]:
    rows = [["Group", "Of the floor", "Compared", "Mean ratio", "Worst ratio", "Fastest peers"]]
    for group in groups:
        peers = dict.fromkeys(row.fastest_peer for row in group.workloads if row.ratio)
        rows.append(
            [
                group.name,
                _shown(group.mean_floor_share, ".0%"),
                f"{group.compared} of {len(group.workloads)}",
                *(_shown(ratio, ".2f") for ratio in (group.mean_ratio, group.worst_ratio)),
                ", ".join(filter(None, peers)) or "-",
            ]
        )
    has_peers = any(group.compared for group in groups)
    return _table(rows if has_peers else [row[:2] for row in rows])


def as_lines(results: list[Result]) -> list[str]:
    stack = next((it.stack for it in results if it.stack.device), results[0].stack)
    card = f"{stack.device.name}, driver {stack.device.driver}" if stack.device else "No GPU"
    lines, groups = [f"{card}, torch {stack.torch}, Triton {stack.triton}"], groups_of(results)
    if ceilings := next(filter(None, map(_ceilings, results)), None):
        text = "Ceilings: a launch {:.2f} µs, reading {:.2f} TB/s, bf16 {:.0f} TFLOP/s"
        lines.append(text.format(*ceilings.values()))
    for group in groups:
        lines += _group_table(group, results)
    lines += [*_summary(groups), ""]
    lines.append("Times are microseconds ± noise. A star: not in a graph. A dash: not timed.")
    if results[1:]:
        first = results[0].stack.backend
        lines.append(
            f"A ratio is the fastest peer's time over that of {first}. Means are geometric."
        )
    for result in results:
        lines += [f"{result.stack.backend}: {problem}" for problem in left_undone(result)]
        wrong = (case for case in timed_cases(result).values() if case.outcome.is_failure)
        lines += [f"{result.stack.backend}: {case.reason or case.id}" for case in wrong]
    return [printable(line) for line in lines]
