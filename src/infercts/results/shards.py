"""Splits a list of cases into shards of equal time, in the same way on every machine."""

import hashlib
import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import median

from infercts.errors import OptionError
from infercts.results.reading import read_result
from infercts.results.records import Shard

_RECORD = "measurements/h200/qualification.json"
_MOST_SHARDS = 1000
_LEAST_SECONDS = 0.01  # so that quick cases are spread too


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise OptionError(
            f"--shard is {text!r}, and must be I/N, with I from 1 to N and N at most {_MOST_SHARDS}"
        )
    return Shard(number=int(found[1]), count=int(found[2]))


def recorded_seconds(root: Path, time_budget: float | None = None) -> dict[str, float]:
    """Each case's time in the qualification that comes with the suite, or a property's budget."""
    return {
        case.id: time_budget if time_budget and "examples" in case.figures else case.seconds
        for case in read_result(root / _RECORD).cases
    }


def split(
    cases: Collection[str], count: int, pinned: Collection[str], recorded: Mapping[str, float]
) -> dict[str, int]:
    """Each case's shard, from 1. The longest cases go first, each to the shortest shard so far.

    Cases that are not pinned depend on the machine, so they go last and cannot move the others.
    """
    by_file = defaultdict(list)
    for case, seconds in recorded.items():
        by_file[case.partition("::")[0]].append(seconds)
    usual = {file: median(times) for file, times in by_file.items()}

    def time_of(case: str) -> float:
        return max(recorded.get(case, usual.get(case.partition("::")[0], 1.0)), _LEAST_SECONDS)

    shards, places = [(0.0, number) for number in range(1, count + 1)], {}
    for case in sorted(cases, key=lambda case: (case not in pinned, -time_of(case), case)):
        total, places[case] = shards[0]
        heapq.heapreplace(shards, (total + time_of(case), places[case]))
    return places


def split_digest(places: Mapping[str, int]) -> str:
    return hashlib.sha256(repr(sorted(places.items())).encode()).hexdigest()
