"""The folder that one run writes into. It holds that run's result from the first moment."""

import fcntl
import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from infercts.errors import InputError
from infercts.results.files import (
    CARD_PREFIX,
    JOURNAL,
    JUNIT,
    REPORT,
    RESULT,
    SHELF_PREFIX,
    SUMS,
    WRITTEN,
    as_json,
    write_result,
    write_whole,
)
from infercts.results.journal import Event, Finished, Journal, Opened, Planned, as_line
from infercts.results.junit import as_junit
from infercts.results.privacy import anonymous
from infercts.results.records import Result

_LOCK = ".infercts-lock"
_REST = 10  # result.json is rewritten in at most a tenth of the time


class Folder:
    """Locked while it is open, so that a second run is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shelf: Path | None = None  # where the earlier result has moved
        self._is_cleared = False
        self._created = [p for p in (path, *path.parents) if not p.exists()]

    def __enter__(self) -> "Folder":
        lock = self.path / _LOCK
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not lock.exists() or not os.path.samestat(os.fstat(self._lock), lock.stat()):
                raise BlockingIOError  # its holder removed it in between
        except BlockingIOError:
            raise InputError(
                f"another run is writing to {self.path}: choose another --out"
            ) from None
        except OSError as problem:
            raise InputError(f"cannot write results to {self.path}: {problem.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        (self.path / _LOCK).unlink(missing_ok=True)
        os.close(self._lock)
        for path in self._created:
            with suppress(OSError):  # unless it is empty
                path.rmdir()

    def _written(self) -> list[Path]:
        return [
            path for name in (*WRITTEN, f"{CARD_PREFIX}[0-9]*") for path in self.path.glob(name)
        ]

    def shelve(self) -> None:
        """At once, so that a run which is killed cannot leave an earlier result as its own."""
        self._is_cleared = True
        if not (earlier := self._written()):
            return
        shelves = (self.path / f"{SHELF_PREFIX}{number}" for number in itertools.count(1))
        try:
            self.shelf = next(shelf for shelf in shelves if not shelf.exists())
            self.shelf.mkdir()
            for path in earlier:
                path.rename(self.shelf / path.name)
        except OSError as problem:
            raise InputError(f"cannot write results to {self.path}: {problem.strerror}") from None

    def clear(self) -> None:
        """Removes what this run wrote."""
        for path in self._written():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def put_back(self) -> None:
        """Leaves the folder as it was found."""
        if self._is_cleared:
            self.clear()
        if self.shelf:
            for path in self.shelf.iterdir():
                path.rename(self.path / path.name)
            self.shelf.rmdir()
            self.shelf = None


class Keeper:
    """Keeps a run's events in a folder's journal, and result.json close behind them."""

    def __init__(self, folder: Path, opening: Result) -> None:
        self._folder, opening = folder, anonymous(opening)
        self._journal = Journal(opening)
        self._is_behind, self._rests_until = False, 0.0
        self._unwritten: list[Event] = [Opened(opening)]
        self._has_begun = False
        # A run that is resumed may yet be refused, and must then have changed nothing.
        if not opening.resumed:
            self._begin()

    def _begin(self) -> None:
        write_whole(self._folder / JOURNAL, b"".join(map(as_line, self._unwritten)))
        (self._folder / SUMS).unlink(missing_ok=True)
        (self._folder / REPORT).unlink(missing_ok=True)
        write_whole(self._folder / JUNIT, as_junit(self._write(0)))
        self._has_begun = True

    def keep(self, events: list[Event]) -> None:
        events = [anonymous(event) for event in events]
        for event in events:
            self._journal.add(event)
        if not self._has_begun:
            self._unwritten += events
            if any(isinstance(event, Finished) for event in events):
                self._begin()
            return
        self._is_behind |= any(isinstance(event, Opened | Planned | Finished) for event in events)
        try:
            with (self._folder / JOURNAL).open("ab") as file:
                file.write(b"".join(map(as_line, events)))
                file.flush()
                os.fsync(file.fileno())  # a dying card often takes its machine along
        except OSError as problem:
            raise InputError(f"cannot write {self._folder / JOURNAL}: {problem.strerror}") from None

    def catch_up(self, seconds: float) -> None:
        if self._is_behind and (began := time.monotonic()) >= self._rests_until:
            self._write(seconds)
            self._is_behind = False
            self._rests_until = began + _REST * (time.monotonic() - began)

    def _write(self, seconds: float) -> Result:
        result = self._journal.result(seconds, has_ended=False)
        write_whole(self._folder / RESULT, as_json(result))
        return result

    def finish(self, seconds: float) -> list[Path]:
        written = write_result(self._journal.result(seconds), self._folder)
        (self._folder / JOURNAL).unlink(missing_ok=True)
        return written
