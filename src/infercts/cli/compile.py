"""`infercts compile`."""

from typing import Annotated

import typer

from infercts.backends import DEFAULT_BACKEND
from infercts.cli.launch import launch, opening, show
from infercts.cli.suite_process import Job
from infercts.compiling.table import table_of
from infercts.results.records import Outcome, Result
from infercts.results.verdict import UNFINISHED
from infercts.targets import Target, target_named


def compile_(
    target: Annotated[str, typer.Option(help="The target to build for. No card is needed.")],
    backend: Annotated[
        str, typer.Option(help="The kernels to build: a name, or module[:attribute].")
    ] = DEFAULT_BACKEND,
) -> None:
    """Build a backend's Triton kernels for a target, and show what each needs.

    Exits 1 if one does not compile, or would not launch there.
    """
    wanted = target_named(target)
    print(f"Building the kernels of {backend} for {wanted.name} ({wanted.arch})", flush=True)
    arguments = ["-m", f"compile and {wanted.name}", f"--backend={backend}", "--command=compile"]
    job = Job(
        opening("compile", backend), [*arguments, "-p", "xdist", "-n", "auto", "--maxprocesses=3"]
    )
    ending = launch(None, lambda _: job, quiet=True)
    if ending.result.problems or not ending.result.cases:
        raise typer.Exit(show(ending) or UNFINISHED)
    raise typer.Exit(_show(ending.result, wanted))


def _show(result: Result, target: Target) -> int:
    builds = [build for case in result.cases for build in case.builds]
    if builds:
        print(*table_of(builds, target), sep="\n")
    idle = [case for case in result.cases if case.outcome is not Outcome.PASSED]
    for case in idle:
        print(f"{case.outcome.value}: {case.reason or case.id}")
    if any(case.outcome.is_failure for case in idle):
        return 1
    if any(case.outcome is not Outcome.NOT_APPLICABLE for case in idle):
        return UNFINISHED
    built = f"All {len(builds)} builds fit {target.name}, with Triton {result.stack.triton}."
    print(f"{built} None was run." if builds else "Not applicable: nothing was checked.")
    return 0
