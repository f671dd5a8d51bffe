"""Gives a case that measures speed its card to itself. Other cases share one."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from infercts.harness.cases.booking import LockFile

_QUEUE, _CARD = 0, 1


class Turns:
    """A readers-writer lock between processes, which a process's death releases."""

    def __init__(self, name: str) -> None:
        self._locks = LockFile(f"turns on {name}")

    @contextmanager
    def taking(self, *, alone: bool) -> Iterator[None]:
        # Whoever waits for the card holds up the queue, or sharers could keep it for ever.
        self._locks.set(_QUEUE, fcntl.LOCK_EX)
        self._locks.set(_CARD, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        self._locks.set(_QUEUE, fcntl.LOCK_UN)
        try:
            yield
        finally:
            self._locks.set(_CARD, fcntl.LOCK_UN)
