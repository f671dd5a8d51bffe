"""--resume and --lf: going on from the result that a folder holds."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from infercts.cli.launch import now
from infercts.cli.suite_process import Job
from infercts.errors import InputError
from infercts.results.files import JOURNAL, RESULT, SUMS
from infercts.results.folder import Folder
from infercts.results.journal import Event, Joined, Opened, Problem
from infercts.results.privacy import anonymous
from infercts.results.reading import read_result
from infercts.results.records import Result, Resumption
from infercts.results.sameness import request_differences, stack_differences
from infercts.results.verify import file_faults


def job_in(folder: Folder | None, job: Job, resume: bool = False) -> Job:
    """The job, with the folder made ready for it."""
    if folder is None:
        return job
    job = dataclasses.replace(job, folder=folder.path)
    if resume and (before := _result_so_far(folder.path)):
        return _resumed(job, before)
    folder.shelve()
    return job


def _result_so_far(folder: Path) -> Result | None:
    """None where no case has finished, so that there is nothing to go on from."""
    if not (folder / RESULT).exists():
        if (folder / JOURNAL).exists():
            raise InputError(f"{folder / JOURNAL}: there is no {RESULT} beside it to resume")
        return None
    before = read_result(folder / RESULT)
    if (folder / SUMS).exists() and (fault := next(file_faults(folder / RESULT, RESULT), None)):
        raise InputError(f"{folder} cannot be resumed: {fault}")
    return before if any(case.outcome.is_finished for case in before.cases) else None


def _resumed(job: Job, before: Result) -> Job:
    """It runs only what `before` lacks, and is refused if it turns out to be another run."""
    finished = sum(case.outcome.is_finished for case in before.cases)
    opening = replace(
        before,
        required=job.opening.required,
        problems=[],
        resumed=[*before.resumed, Resumption(started=now(), finished_before=finished)],
    )
    seed = before.stack.search_seed
    arguments = [*job.arguments, *[f"--hypothesis-seed={seed}"] * (seed is not None)]
    objection = _objection(before, job.folder)
    return dataclasses.replace(job, opening=opening, arguments=arguments, objection=objection)


def _objection(before: Result, folder: Path | None) -> Callable[[Event], str | None]:
    def object_to(event: Event) -> str | None:
        differences, stack = [], event.stack if isinstance(event, Joined) else None
        if isinstance(event, Problem) and event.is_bad_input:
            return event.text
        if isinstance(event, Opened):
            after = anonymous(event.result)
            differences = request_differences(before, after)
            differences += [f"it was shard {before.shard}"] * (
                str(before.shard) != str(after.shard)
            )
            stack = None if any(it.host for it in before.all_stacks) else after.stack
        if stack:
            each = (stack_differences(it, anonymous(stack)) for it in before.all_stacks)
            closest = min(each, key=len)
            differences += closest
        if not differences:
            return None
        return f"{folder} holds another run, which cannot be resumed: {'; '.join(differences)}"

    return object_to


def failures_of(result: Result) -> list[str]:
    """As options for pytest. A property gets its failing input, which a new search may miss."""
    failed = [case for case in result.cases if case.failure or case.outcome.is_failure]
    options = [f"--case={case.id}" for case in failed]
    examples = [[case.id, case.example.input] for case in failed if case.example]
    return options + [f"--example-of={json.dumps(example)}" for example in examples]
