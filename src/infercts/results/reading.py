"""Reads results that someone else may have written, or changed."""

import json
import re
from collections import Counter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.protocol import FAMILIES, SUBJECT_OF
from infercts.results.archives import shown_as, unpacked
from infercts.results.files import CARD_PREFIX, JOURNAL, JUNIT, RESULT, SHELF_PREFIX, SUMS
from infercts.results.journal import CUT_SHORT, Journal, Opened, decode_event
from infercts.results.records import (
    FORMAT,
    OTHER_SUBJECTS,
    Case,
    Evidence,
    FailureKind,
    Outcome,
    Result,
)
from infercts.results.verdict import tally

# Format 1 does not tell a wrong result from an error.
_FAILURE_OF = {Outcome.CRASHED: FailureKind.CRASH, Outcome.UNSUPPORTED: FailureKind.UNSUPPORTED}


def find_results(path: Path) -> list[Path]:
    """`path` is a result file, a folder with one, or a folder of such folders."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: there is no such file or folder")
    if (path / RESULT).exists():
        return [path / RESULT, *sorted(path.glob(f"{CARD_PREFIX}[0-9]*/{RESULT}"))]
    found = [file for file in sorted(path.rglob(RESULT)) if not _is_shelved(file, path)]
    if not found:
        raise InputError(f"{path}: it holds no {RESULT}")
    return found


def read_results(path: Path) -> dict[str, Result]:
    """All that `find_results` finds there, or in an archive, by the name of each."""
    with unpacked(path) as root:
        return {shown_as(file, root, path): read_result(file) for file in find_results(root)}


def lost_results(path: Path) -> list[Path]:
    """The folders below `path` that a run began to write, and that hold no result."""
    begun = {file.parent for name in (JUNIT, SUMS, JOURNAL) for file in path.rglob(name)}
    begun |= {folder for folder in path.rglob(f"{CARD_PREFIX}[0-9]*") if folder.is_dir()}
    return sorted(f for f in begun if not (f / RESULT).exists() and not _is_shelved(f, path))


def _is_shelved(path: Path, root: Path) -> bool:
    return any(part.startswith(SHELF_PREFIX) for part in path.relative_to(root).parts)


def read_result(path: Path) -> Result:
    """Of a run that did not end, its journal has the last word."""
    result = _read_file(path)
    journal = path.with_name(JOURNAL)
    if path.name == RESULT and CUT_SHORT in result.problems and journal.exists():
        kept = _read_journal(journal)
        if (kept.started, kept.suite, kept.card) != (result.started, result.suite, result.card):
            raise InputError(f"{journal}: it is of another run than the {RESULT} beside it")
        result = replace(kept, seconds=result.seconds)
    seen = Counter(case.id for case in result.cases)
    for index, case in enumerate(result.cases):
        if seen[case.id] > 1:
            raise InputError(f"{path}: {case.id!r} is listed twice - at `$.cases[{index}]`")
        if not 0 <= case.stack <= len(result.other_stacks):
            raise InputError(f"{path}: there is no such stack - at `$.cases[{index}].stack`")
    return _from_format_1(result) if result.format == 1 else result


def _read_file(path: Path) -> Result:
    try:
        # Its errors have line numbers; msgspec's do not. As text, NaN is refused with its place.
        fields = json.loads(path.read_bytes(), parse_constant=str)
        if not isinstance(fields, dict) or "format" not in fields:
            raise ValueError("it has no `format`, so it is no infercts result")
        if fields["format"] not in range(1, FORMAT + 1):
            known = f"this release reads 1 to {FORMAT}"
            raise ValueError(f"`format` is {fields['format']!r}, and {known}")
        result = msgspec.convert(fields, Result)
        msgspec.json.encode(result)  # JSON can spell half a character, which nothing can print
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {problem}") from None
    return result


def _read_journal(path: Path) -> Result:
    number, journal = 0, None
    try:
        # What follows the last line break is a line that the run's death cut off.
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):  # noqa: B007
            event = decode_event(line)
            if journal:
                journal.add(event)
            elif isinstance(event, Opened):
                journal = Journal(event.result)
            else:
                break
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (ValueError, IndexError, RecursionError, msgspec.DecodeError) as problem:
        raise InputError(f"{path}: line {number} is damaged: {problem}") from None
    if not journal:
        raise InputError(f"{path}: it does not begin like the journal of an infercts run")
    return journal.result(has_ended=False)


def _from_format_1(result: Result) -> Result:
    """Fills in what can be known. Its verdicts stay, since they were given by other rules."""

    def completed(case: Case) -> Case:
        folder = case.id.removeprefix("suite/").partition("/")[0]
        is_subject = folder in (*FAMILIES, *OTHER_SUBJECTS)
        on_host = case.evidence in (Evidence.CPU, Evidence.RECORDED) and not case.operation
        return replace(
            case,
            subject=SUBJECT_OF.get(case.operation or "", folder if is_subject else None),
            host_only=on_host or folder == "memory",
            failure=_FAILURE_OF.get(case.outcome),
        )

    cases, claims = [*map(completed, result.cases)], []
    for claim in result.claims:
        counts = tally([case for case in cases if claim.target in case.targets], claim.target)
        new = "on_card", "host_only", "host_only_passed"
        claims.append(replace(claim, **{name: getattr(counts, name) for name in new}))
    return replace(result, cases=cases, claims=claims)


def read_sums(folder: Path) -> dict[str, str] | None:
    """Each listed file's digest, or None where the folder has no list."""
    path = folder / SUMS
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except FileNotFoundError:
        return None
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    sums = {}
    for number, line in enumerate(lines, 1):
        if found := re.fullmatch(r"([0-9a-f]{64}) [ *]((?:\w+/)?\w[\w.-]*)\s*", line):
            sums[found[2]] = found[1]
        elif line.strip():
            raise InputError(f"{path}: line {number} is not a SHA-256 and a file of this folder")
    return sums
