"""Builds Triton kernels for a GPU that is not here, and checks them against its limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infercts.results.builds import Build


def check_kernels(launch: Callable[[], object], target: str) -> list[Build]:
    """Build every Triton kernel that `launch()` starts, for the target of that name.

    Nothing runs, and no GPU is needed. `launch` is called in a new process, so it must be a
    module's function or a `functools.partial` of one. Raises AssertionError if a kernel would not
    launch on the target, or if there is none.
    """
    # Imported late, so that the command line starts quickly.
    from infercts.compiling.process import build_in_subprocess
    from infercts.targets import target_named

    compiled = build_in_subprocess(launch, target_named(target))
    if compiled.problems:
        raise AssertionError("\n".join(compiled.problems))
    if not compiled.builds:
        raise AssertionError("no Triton kernel was launched, so nothing was checked")
    return compiled.builds
