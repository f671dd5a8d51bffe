"""The pipe to the command that started this pytest. Under plain pytest there is none."""

import os
from contextlib import suppress
from typing import BinaryIO

from infercts.results.journal import Event, as_line

_pipe: BinaryIO | None = None


def connect(descriptor: int) -> None:
    global _pipe
    os.set_inheritable(descriptor, False)
    _pipe = os.fdopen(descriptor, "wb")


def is_connected() -> bool:
    return _pipe is not None


def send(event: Event) -> None:
    if _pipe:
        with suppress(BrokenPipeError):  # the command was killed, and this process will follow
            _pipe.write(as_line(event))
            _pipe.flush()
