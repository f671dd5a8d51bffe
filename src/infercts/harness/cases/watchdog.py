"""Ends the process in which a case hangs, and tells the controller what that process is doing.

faulthandler's timer is a thread in C, so neither a held GIL nor blocked signals stop it.
"""

import faulthandler
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CASE_TIMEOUT, BUILD_TIMEOUT = "--case-timeout", "--build-timeout"


class Watchdog:
    def __init__(self, case_seconds: float, build_seconds: float) -> None:
        self.limits = {CASE_TIMEOUT: case_seconds, BUILD_TIMEOUT: build_seconds}
        self.built: set[str] = set()  # operations that no longer get the time for a first build
        self._channel: Any = None
        self._last_words: int | None = None  # a file descriptor; None until `start`
        self._limit: str | None = None  # the option whose clock is running
        self._deadline = 0.0

    def start(self, channel: Any, last_words: str | None) -> None:
        """A crash or a hang leaves its stack in the file `last_words`, or else on stderr."""
        self._channel = channel
        self._last_words = os.open(last_words, os.O_WRONLY) if last_words else os.dup(2)
        faulthandler.enable(self._last_words)

    def tell(self, **news: Any) -> None:
        """Sets these fields of the controller's `Status` for this worker."""
        if self._channel is not None:
            self._channel.send(news)

    def watch(self, limit: str | None, seconds: float | None = None) -> None:
        """Starts the clock of the option `limit`. None stops it."""
        if self._last_words is None:
            return
        self._limit = limit
        if limit is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            seconds = max(self.limits[limit] if seconds is None else seconds, 1e-3)
            self._deadline = time.monotonic() + seconds
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._last_words)
        self.tell(limit=limit, seconds=seconds)

    def watch_afresh(self) -> None:
        self.watch(self._limit)

    @contextmanager
    def building(self) -> Iterator[None]:
        """The case's own clock stands still meanwhile."""
        if self._limit != CASE_TIMEOUT:
            yield
            return
        left = self._deadline - time.monotonic()
        self.watch(BUILD_TIMEOUT)
        try:
            yield
        finally:
            self.watch(CASE_TIMEOUT, left)

    @contextmanager
    def calling(self, operation: str) -> Iterator[None]:
        """Any backend may build its kernels in its first call, or wait for a worker that does."""
        self.tell(operation=operation)
        if operation in self.built:
            yield
            return
        with self.building():
            yield
        self.built.add(operation)

    def see_triton_builds(self) -> None:
        import triton.compiler

        triton.compiler.compile = self.building()(triton.compiler.compile)
