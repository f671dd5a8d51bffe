"""Writes a result's folder."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.results.junit import as_junit
from infercts.results.records import Result
from infercts.results.regressions import saved

RESULT, JUNIT, REPORT, SUMS = "result.json", "junit.xml", "report.html", "SHA256SUMS"
FAILURES = "failures"
CARD_PREFIX, SHELF_PREFIX = "card-", "earlier-"


def written_in(folder: Path) -> list[Path]:
    names = RESULT, JUNIT, REPORT, SUMS, FAILURES, f"{CARD_PREFIX}[0-9]*"
    return [path for name in names for path in folder.glob(name)]


def prepare_folder(folder: Path) -> Path | None:
    """Make sure that a result can be written there. Returns where an earlier one has moved.

    It moves at once, so that a run that is killed cannot leave it to be taken for its own.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if not (earlier := written_in(folder)):
            return None
        shelves = (folder / f"{SHELF_PREFIX}{number}" for number in itertools.count(1))
        shelf = next(shelf for shelf in shelves if not shelf.exists())
        shelf.mkdir()
        for path in earlier:
            path.rename(shelf / path.name)
    except OSError as problem:
        raise InputError(f"cannot write results to {folder}: {problem.strerror}") from None
    return shelf


def put_back(shelf: Path) -> None:
    for path in shelf.iterdir():
        path.rename(shelf.parent / path.name)
    shelf.rmdir()


def _contents(result: Result) -> Iterator[tuple[str, bytes]]:
    from infercts.results.report import as_html  # Jinja would slow every command's start

    yield RESULT, msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"
    yield JUNIT, as_junit(result) + b"\n"
    for case in result.cases:
        if case.example:
            name, text = saved(case, result.all_stacks[case.stack])
            yield f"{FAILURES}/{name}", text.encode()
    yield REPORT, as_html(result).encode()


def write_result(result: Result, folder: Path) -> list[Path]:
    """The digests go last, so a folder that has them is whole."""
    if (folder / RESULT).exists():  # another run has finished there meanwhile
        prepare_folder(folder)
    sums = {}
    for name, data in _contents(result):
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
