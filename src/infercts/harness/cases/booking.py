"""Shares one card's memory among its workers: a case books what it needs, or waits its turn.

Each 256 MiB is one byte of a lock file, so a worker that dies gives its booking back.
"""

import fcntl
import hashlib
import os
import tempfile
import time
from pathlib import Path

import torch

_UNIT_BYTES = 2**28
_UNBOOKED_BYTES = 2**28  # which every worker has beside its context
_LOCKS_A_NAME = 2**16


class NoRoom(torch.OutOfMemoryError):
    """The card cannot hold a case's own tensors, which is no fault of the backend."""


class NotBooked(BaseException):
    """Other cases have booked the card's memory. Not an Exception, which a backend might catch."""

    def __init__(self, size: int) -> None:
        self.size = size  # that the case needs so far


class LockFile:
    """Locks between processes, which are bytes of one empty file. Nothing is left that grows."""

    def __init__(self, name: str) -> None:
        path = Path(tempfile.gettempdir(), f"infercts-{os.getuid()}.lock")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        digest = hashlib.sha256(name.encode()).digest()
        self._first = _LOCKS_A_NAME * int.from_bytes(digest[:5], "little")

    def set(self, lock: int, kind: int) -> None:
        fcntl.lockf(self._file, kind, 1, self._first + lock)

    def try_to_take(self, lock: int) -> bool:
        try:
            self.set(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


class Booking:
    """With no `name` the worker has its card to itself, and every booking succeeds."""

    def __init__(self, name: str | None = None, bookable_bytes: int = 0) -> None:
        self._locks = LockFile(f"memory of {name}") if name else None
        self._units = bookable_bytes // _UNIT_BYTES if name else 0
        self._queue = self._units  # whoever waits holds this, so that small cases cannot overtake
        self._held: set[int] = set()

    def _wanted(self, size: float) -> int:
        size = min(size - _UNBOOKED_BYTES, self._units * _UNIT_BYTES)
        return -int(-size // _UNIT_BYTES)

    def _take_free_units(self, wanted: int) -> bool:
        assert self._locks
        for unit in range(self._units):
            if (
                len(self._held) < wanted
                and unit not in self._held
                and self._locks.try_to_take(unit)
            ):
                self._held.add(unit)
        return len(self._held) >= wanted

    def grow_to(self, size: int) -> bool:
        """Never waits: two cases that each held a part would wait for one another."""
        if not self._locks or (wanted := self._wanted(size)) <= len(self._held):
            return True
        if not self._locks.try_to_take(self._queue):
            return False
        try:
            return self._take_free_units(wanted)
        finally:
            self._locks.set(self._queue, fcntl.LOCK_UN)

    def wait_for(self, size: float) -> None:
        """Call it with the case's memory freed. It gives back what it holds, and starts anew."""
        self.release()
        if not self._locks:
            return
        self._locks.set(self._queue, fcntl.LOCK_EX)
        try:
            while not self._take_free_units(self._wanted(size)):
                time.sleep(0.02)
        finally:
            self._locks.set(self._queue, fcntl.LOCK_UN)

    def release(self) -> None:
        while self._locks and self._held:
            self._locks.set(self._held.pop(), fcntl.LOCK_UN)


own = Booking()  # this process's, which a worker replaces as it starts
