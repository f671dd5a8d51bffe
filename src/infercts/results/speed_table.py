"""Several backends' times on one card, as text or as JSON."""

from typing import Any

import msgspec

from infercts.results.records import Case, Outcome, Result
from infercts.results.text import printable

FORMAT = 1
_CEILINGS = "launch_microseconds", "read_terabytes_a_second", "bf16_teraflops"


def _workloads(result: Result) -> dict[str, Case]:
    return {case.id.partition("[")[2].removesuffix("]"): case for case in result.cases}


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
            "workloads": [row(*item) for item in _workloads(result).items()],
        }
        for result in results
    ]
    return {"format": FORMAT, "runs": runs}


def left_undone(result: Result) -> list[str]:
    """Why workloads in the backend's scope have no time."""
    skipped = [item for item in _workloads(result).items() if item[1].outcome is Outcome.SKIPPED]
    return [*result.problems, *(f"{name} did not run: {case.reason}" for name, case in skipped)]


def _cell(case: Case | None) -> str:
    if case is None or case.outcome is not Outcome.PASSED:
        return "WRONG" if case and case.outcome.is_failure else "-"
    took, noise, floor = (case.figures[f"{x}microseconds"] for x in ("", "noise_", "floor_"))
    return f"{'*' * (not case.figures['in_a_graph'])}{took:.1f} ± {noise:.1f} ({floor / took:4.0%})"


def as_lines(results: list[Result]) -> list[str]:
    stack, columns = results[0].stack, [_workloads(result) for result in results]
    card = f"{stack.device.name}, driver {stack.device.driver}" if stack.device else "No GPU"
    lines = [f"{card}, torch {stack.torch}, Triton {stack.triton}"]
    if ceilings := next(filter(None, map(_ceilings, results)), None):
        text = "Ceilings: a launch {:.2f} µs, reading {:.2f} TB/s, bf16 {:.0f} TFLOP/s"
        lines.append(text.format(*ceilings.values()))
    rows = [["", "floor", *(result.stack.backend for result in results)]]
    for name in dict.fromkeys(name for column in columns for name in column):
        cases = [column.get(name) for column in columns]
        floors = [case.figures["floor_microseconds"] for case in cases if case and case.figures]
        rows.append([name, f"{floors[0]:.1f}" if floors else "-", *map(_cell, cases)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        right = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join([name.ljust(widths[0]), *right]))
    lines.append("Microseconds ± noise (floor over time). * not in a graph. - did not run.")
    for result in results:
        lines += [f"{result.stack.backend}: {problem}" for problem in left_undone(result)]
        lines += [case.reason or case.id for case in result.cases if case.outcome.is_failure]
    return [printable(line) for line in lines]
