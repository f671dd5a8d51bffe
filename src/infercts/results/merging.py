"""Joins the shards of a run into one result."""

from collections.abc import Sequence

from msgspec.structs import replace

from infercts.errors import InputError
from infercts.results.journal import Finished, Joined, Journal, Problem
from infercts.results.records import Outcome, Result, Shard
from infercts.results.sameness import request_differences, stack_differences

_Found = tuple[str, Result, Shard]


def merged(results: Sequence[tuple[str, Result]], required: Sequence[str] = ()) -> Result:
    """Each shard's result comes with the name that the user knows it by."""
    shards = []
    for name, result in results:
        if not result.shard:
            raise InputError(f"{name}: it is no shard; `infercts qualify --shard I/N` writes one")
        shards.append((name, result, result.shard))
    shards.sort(key=lambda found: found[2].number)
    # The shard that most others agree with, so that the odd one is the one named.
    _, first, shard = max(
        shards, key=lambda a: (bool(a[1].cases), sum(not _mismatches(a[1], b[1]) for b in shards))
    )
    unfinished = [
        replace(case, outcome=Outcome.NOT_RUN) if case.outcome.is_finished else case
        for case in first.cases
    ]
    journal = Journal(
        replace(
            first,
            claims=shard.claims,
            shard=None,
            merged_shards=shard.count,
            started=min((result.started for _, result, _ in shards), key=lambda t: t.timestamp()),
            seconds=sum(result.seconds for _, result, _ in shards),
            options=[option for option in first.options if not option.startswith("--shard")],
            required=sorted({*required, *(name for _, r, _ in shards for name in r.required)}),
            resumed=[resumption for _, result, _ in shards for resumption in result.resumed],
            whole_suite=all(result.whole_suite for _, result, _ in shards),
            problems=_absent_or_repeated(shards, shard.count),
            card_memory=shards[0][1].card_memory,
            health=[card for _, result, _ in shards for card in result.health],
            cases=unfinished,
        )
    )
    stacks = 0
    for name, result, own in shards:
        mismatches = _mismatches(first, result) if result.cases else []
        problems = [f"it is of another run: {'; '.join(mismatches)}"] if mismatches else []
        for problem in problems + result.problems:
            journal.add(Problem(f"shard {own} ({name}): {problem}"))
        if mismatches or not result.cases:
            continue
        for stack in result.all_stacks:
            journal.add(Joined(stack))
        for case in result.cases:
            if case.outcome.is_finished:
                kernels = result.kernels.get(case.operation or "", [])
                journal.add(Finished(replace(case, stack=stacks + case.stack), kernels))
            elif case.outcome is Outcome.NOT_RUN:
                journal.planned[case.id] = case
        stacks += len(result.all_stacks)
    return journal.result()


def _mismatches(first: Result, other: Result) -> list[str]:
    found = request_differences(first, other) + stack_differences(first.stack, other.stack)
    if [use.waiver for use in first.waivers] != [use.waiver for use in other.waivers]:
        found.append("its waivers differ")
    assert first.shard
    assert other.shard
    if not found and first.shard.split_digest != other.shard.split_digest:
        found.append("it split another list of cases")
    return found


def _absent_or_repeated(shards: list[_Found], count: int) -> list[str]:
    problems = []
    for number in range(1, count + 1):
        names = [name for name, _, own in shards if (own.number, own.count) == (number, count)]
        if not names:
            problems.append(f"shard {number}/{count} is missing")
        elif len(names) > 1:
            problems.append(f"shard {number}/{count} is repeated: {', '.join(names)}")
    return problems
