"""A result's folder."""

import itertools
import tempfile
from pathlib import Path

import msgspec

from infercts.errors import InputError
from infercts.results.junit import as_junit
from infercts.results.records import Result

RESULT, JUNIT = "result.json", "junit.xml"


def prepare_folder(folder: Path) -> Path | None:
    """Make sure that a result can be written there. Returns where an earlier one has moved.

    It moves at once, so that a run that is killed cannot leave it to be taken for its own.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        earlier = [folder / name for name in (RESULT, JUNIT) if (folder / name).exists()]
        if not earlier:
            return None
        shelves = (folder / f"earlier-{number}" for number in itertools.count(1))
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


def write_result(result: Result, folder: Path) -> list[Path]:
    contents = {
        folder / RESULT: msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n",
        folder / JUNIT: as_junit(result) + b"\n",
    }
    for path, data in contents.items():
        unfinished = path.with_name(f".{path.name}.part")
        unfinished.write_bytes(data)
        unfinished.replace(path)
    return list(contents)
