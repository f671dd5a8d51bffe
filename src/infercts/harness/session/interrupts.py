"""Ctrl-C and SIGTERM end a run only at moments when its result can still be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

_held: list[int] = []
_was_raised = False


def _on_both(handler: Callable[[int, FrameType | None], object]) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)
        signal.signal(signal.SIGTERM, handler)


def hold() -> None:
    """Keeps one signal for `allow`. Another is let through, in case start-up itself hangs."""

    def keep(number: int, _: FrameType | None) -> None:
        _held.append(number)
        if len(_held) > 1:
            raise KeyboardInterrupt

    _on_both(keep)


def allow() -> None:
    def interrupt(*_: object) -> None:
        global _was_raised
        ignore()  # CI systems send a second signal soon after the first
        _was_raised = True
        raise KeyboardInterrupt

    _on_both(interrupt)
    if _held:
        _held.clear()
        interrupt()


def insist() -> None:
    """Raises the interrupt again: the code that it landed in may have swallowed or replaced it."""
    if _was_raised:
        raise KeyboardInterrupt


def ignore() -> None:
    global _was_raised
    _was_raised = False
    _on_both(lambda *_: None)


def restore() -> None:
    _held.clear()
    _on_both(signal.default_int_handler)
