"""Ends a process whose exit status nobody reads, without taking torch's modules apart first."""

import atexit
import os
import sys
from contextlib import suppress


def exit_at_once() -> None:
    """For `atexit`. The other exit handlers still run, and seconds are saved after them."""
    atexit.unregister(exit_at_once)
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):  # a backend may have replaced it
            stream.flush()
    os._exit(0)
