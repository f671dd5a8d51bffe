"""The files of a result, each of which appears whole or not at all."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.results.card_memory import LOGS
from infercts.results.junit import as_junit
from infercts.results.records import Result
from infercts.results.regressions import saved

RESULT, JUNIT, REPORT, SUMS = "result.json", "junit.xml", "report.html", "SHA256SUMS"
JOURNAL, FAILURES, HARNESS_ERROR = "journal.jsonl", "failures", "infercts-error.txt"
# Those that could pass for a later run's come first.
WRITTEN = RESULT, JUNIT, REPORT, SUMS, JOURNAL, FAILURES, HARNESS_ERROR, LOGS
CARD_PREFIX, SHELF_PREFIX = "card-", "earlier-"


def as_json(result: Result) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"


def _contents(result: Result) -> Iterator[tuple[str, bytes]]:
    from infercts.results.report import as_html  # Jinja would slow every command's start

    yield RESULT, as_json(result)
    yield JUNIT, as_junit(result)
    for case in result.cases:
        if case.example:
            name, text = saved(case, result.all_stacks[case.stack])
            yield f"{FAILURES}/{name}", text.encode()
    yield REPORT, as_html(result).encode()


def write_result(result: Result, folder: Path, logs: Mapping[str, bytes] = {}) -> list[Path]:
    """The digests go last, so a folder that has them is whole."""
    sums = {}
    kept = ((f"{LOGS}/{name}", data) for name, data in logs.items())
    for name, data in chain(kept, _contents(result)):
        write_whole(folder / name, data)
        sums[name] = hashlib.sha256(data).hexdigest()
    write_sums(folder, sums)
    return [folder / name for name in sums]


def write_sums(folder: Path, sums: dict[str, str]) -> None:
    """As `sha256sum` would."""
    lines = [f"{digest}  {name}\n" for name, digest in sums.items()]
    write_whole(folder / SUMS, "".join(lines).encode())


def write_whole(path: Path, data: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # a dying card often takes its machine along
        unfinished.replace(path)
    except OSError as problem:
        if unfinished.exists():
            unfinished.unlink()
        raise InputError(f"cannot write {path}: {problem.strerror}") from None
