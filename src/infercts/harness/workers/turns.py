"""Gives a case that measures speed its card to itself. Other cases share one."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Turns:
    """A readers-writer lock between processes, which a process's death releases.

    Each lock is two bytes of one empty file, so runs leave nothing behind that grows.
    """

    def __init__(self, name: str) -> None:
        path = Path(tempfile.gettempdir(), f"infercts-{os.getuid()}.lock")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._queue = 2 * int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
        self._card = self._queue + 1

    @contextmanager
    def taking(self, *, alone: bool) -> Iterator[None]:
        # Whoever waits for the card holds up the queue, or sharers could keep it for ever.
        self._set(self._queue, fcntl.LOCK_EX)
        self._set(self._card, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        self._set(self._queue, fcntl.LOCK_UN)
        try:
            yield
        finally:
            self._set(self._card, fcntl.LOCK_UN)

    def _set(self, byte: int, kind: int) -> None:
        fcntl.lockf(self._file, kind, 1, byte)
