"""What the controller knows of each xdist worker."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infercts.harness.workers.fleet import Worker

_STACK_LINES = 8
_HARNESS_FRAMES = "/_pytest/", "/pluggy/", "/execnet/", "/harness/", "/hypothesis/", "/contextlib"


@dataclass
class Status:
    """One process's latest news. Its `Watchdog.tell` sets these fields by name."""

    limit: str | None  # the option whose clock is running
    seconds: float | None  # that it has left, from `since`
    since: float = field(default_factory=time.monotonic)
    limits: dict[str, float] = field(default_factory=dict)  # its own, which depend on its card
    stack: dict[str, Any] | None = None
    plan: bytes | None = None  # the `Planned` event, as JSON
    phases: bytes = b""  # of each case that it has collected
    case: str | None = None
    operation: str | None = None
    example: bytes | None = None  # the Example that a property is trying, as JSON
    suspected: str | None = None  # what a crash would mean just now
    worked: bool = False  # it has begun a case
    retired: bool = False  # it left after finishing `case`
    fault: str | None = None  # why it left before any case

    def hear(self, news: dict[str, Any]) -> None:
        if "limit" in news:
            self.since = time.monotonic()
        vars(self).update(news)

    def fraction_of_limit_used(self) -> float:
        limit, seconds = self.limit, self.seconds
        return (time.monotonic() - self.since) / seconds if limit and seconds else 0.0


@dataclass(eq=False)
class Slot:
    """A worker and, one after another, those that replace it."""

    worker: Worker
    status: Status
    last_words: Path | None  # None on another host, where they go to stderr
    node: Any = None  # None once the slot is closed
    collected: bool = False
    had_card: bool = False
    failed_starts: int = 0  # in a row

    def read_last_words(self) -> tuple[str, list[str]]:
        """faulthandler's heading, and the frames nearest to where the case stopped."""
        text = self.last_words.read_text(errors="replace") if self.last_words else ""
        heading, _, threads = text.partition("\n")
        # The main thread is listed last.
        frames = [line for line in threads.rpartition("hread 0x")[2].splitlines() if "File" in line]
        frames = frames[:_STACK_LINES]
        return heading, [line for line in frames if not any(p in line for p in _HARNESS_FRAMES)]
