"""Builds, as text."""

from collections.abc import Sequence

from infercts.results.builds import Build
from infercts.targets import Target

_PADDING = (".sync", ".aligned", ".row.col", ".mma_async")  # the same in every instruction


def problems_of(builds: Sequence[Build]) -> list[str]:
    return [
        f"{build.kernel}{f' ({build.shape})' if build.shape else ''} {build.problem}"
        for build in builds
        if build.problem
    ]


def _short(instruction: str) -> str:
    for part in _PADDING:
        instruction = instruction.replace(part, "")
    return instruction


def table_of(builds: Sequence[Build], target: Target) -> list[str]:
    limit = target.shared_memory_bytes
    memory = f"{'LDS' if target.is_amd else 'shared'} of {limit:,}"
    rows = [("", "kernel", "shape", memory, "registers", "spilled bytes", "matrix instruction")]
    for build in builds:
        needs = f"{build.shared_bytes:,} ({build.shared_bytes / limit:4.0%})"
        figures = needs, str(build.registers), str(build.spill_bytes) + "*" * build.spills_in_loop
        matrix = " ".join(map(_short, build.matrix)) or "-"
        cells = (*figures, matrix) if build.registers else ("-", "-", "-", "does not compile")
        rows.append(("FAIL" if build.problem else "ok", build.kernel, build.shape, *cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, "<<<>>><", widths, strict=True)
        ).rstrip()
        for row in rows
    ]
