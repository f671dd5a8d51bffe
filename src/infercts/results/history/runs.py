"""Reads a folder of results, keeping only a few numbers of each case."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timezone
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from infercts.errors import InputError
from infercts.results.archives import archive_stem, shown_as, unpacked
from infercts.results.files import RESULT, SHELF_PREFIX
from infercts.results.journal import CUT_SHORT
from infercts.results.reading import lost_results, read_result
from infercts.results.records import FORMAT, Outcome, Part, Selection, Stack, Suite, Verdict

ABSENT, PASSED, FAILED, IDLE = range(4)  # a case's state in a run
CPU = "cpu"
_STATES = {outcome: FAILED if outcome.is_failure else IDLE for outcome in Outcome}
_STATES |= {Outcome.PASSED: PASSED, Outcome.DESELECTED: ABSENT}
_WATCHED = "driver", "runtime", "torch", "triton", "backend_version", "backend_digest"


# Whole results would take several times as long to read.
class _Figures(Struct, gc=False, frozen=True):
    microseconds: float = 0.0
    launch_microseconds: float = 0.0
    examples: float | None = None


class _Case(Struct, gc=False):
    id: str
    outcome: Outcome
    operation: str | None = None
    bound_used: float | None = None
    figures: _Figures = _Figures()


class _Claim(Struct):
    target: str


class _Shard(Part, kw_only=True):
    claims: tuple[_Claim, ...] = ()


class _Result(Struct, kw_only=True):
    format: int
    verdict: Verdict | None
    claims: list[_Claim]
    suite: Suite
    started: datetime
    command: str = "qualify"
    selection: Selection = msgspec.field(default_factory=Selection)
    card: Part | None = None
    shard: _Shard | None = None
    merged_shards: int = 0
    stack: Stack
    problems: list[str]
    cases: list[_Case]


_decode = msgspec.json.Decoder(_Result).decode


@dataclass
class Run:
    name: str  # its folder
    started: datetime
    verdict: Verdict | None
    model: str  # of its card
    card: str  # which one
    number: int | None  # of its card, under --each-device
    job: str  # what ran
    shard: Part | None
    merged_shards: int
    stack: dict[str, str]
    cases: NDArray[np.int32]  # places in `Runs.ids`
    states: NDArray[np.int8]
    margins: NDArray[np.float32]  # NaN where there is none
    times: NDArray[np.float32]

    @property
    def night(self) -> date:
        return self.started.date()


@dataclass
class Runs:
    runs: list[Run] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    operations: dict[int, str] = field(default_factory=dict)  # by a case's place
    left_out: list[str] = field(default_factory=list)  # each with its file and the cause


def read_runs(folder: Path) -> Runs:
    if not folder.exists():
        raise InputError(f"{folder}: there is no such file or folder")
    found = Runs()
    archives = [path for path in _below(folder, "*") if archive_stem(path)]
    for place in [folder, *archives]:
        try:
            with unpacked(place) as root:
                for file in [root] if root.is_file() else _below(root, RESULT):
                    _add(found, file, shown_as(file, root, place), folder)
                lost = [] if root.is_file() else lost_results(root)
                found.left_out += [
                    f"{shown_as(it, root, place)}: it holds no {RESULT}" for it in lost
                ]
        except InputError as problem:
            found.left_out.append(str(problem))
    if not found.runs:
        raise InputError(found.left_out[0] if found.left_out else f"{folder}: it holds no {RESULT}")
    return found


def _below(folder: Path, name: str) -> Iterator[Path]:
    for path in sorted(folder.rglob(name)):
        if not any(part.startswith(SHELF_PREFIX) for part in path.relative_to(folder).parts):
            yield path


def _read(file: Path) -> _Result:
    try:
        result = _decode(file.read_bytes())
        if 1 <= result.format <= FORMAT and CUT_SHORT not in result.problems:
            return result
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        pass
    # The full reader follows a journal, and says what is wrong with a file.
    return _decode(msgspec.json.encode(read_result(file)))


def _add(found: Runs, file: Path, shown: str, folder: Path) -> None:
    try:
        result = _read(file)
    except InputError as problem:
        found.left_out.append(str(problem).replace(str(file), shown))
        return
    cases, ids, stack = result.cases, found.ids, result.stack
    places = [ids.setdefault(case.id, len(ids)) for case in cases]
    found.operations.update(
        {n: case.operation for n, case in zip(places, cases, strict=True) if case.operation}
    )
    states = np.array([_STATES[case.outcome] for case in cases], np.int8)
    # A property's inputs change from night to night, and its margin with them.
    margins = [case.bound_used if case.figures.examples is None else None for case in cases]
    figures = [case.figures for case in cases]
    times = [
        it.microseconds if it.microseconds > 2 * it.launch_microseconds else 0 for it in figures
    ]
    with np.errstate(over="ignore"):
        used, took = np.array(margins, np.float32), np.array(times, np.float32)
    used[(states != PASSED) | ~np.isfinite(used)] = np.nan
    took[~((took > 0) & np.isfinite(took))] = np.nan
    described, started = stack.described(), result.started
    watched = {name: described[name] for name in (*_WATCHED, *stack.switches) if name in described}
    found.runs.append(
        Run(
            name=str(Path(shown).parent.relative_to(folder)) if Path(shown) != folder else shown,
            started=started.replace(tzinfo=started.tzinfo or timezone.utc).astimezone(timezone.utc),
            verdict=result.verdict,
            model=stack.device.name if stack.device else CPU,
            card=described.get("card_id") or (f"card-{result.card.number}" if result.card else ""),
            number=result.card.number if result.card else None,
            job=_job(result),
            shard=result.shard,
            merged_shards=result.merged_shards,
            stack=watched | {"suite": result.suite.version},
            cases=np.array(places, np.int32),
            states=states,
            margins=used,
            times=took,
        )
    )


def _job(result: _Result) -> str:
    claims, selection = result.shard.claims if result.shard else result.claims, result.selection
    targets = [claim.target for claim in claims] or selection.targets
    words = [result.stack.backend, *targets, *[result.command] * (result.command != "qualify")]
    return ", ".join(words)
