"""Sees the Triton launches that a backend makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from infercts.harness.cases.machine import has_triton


@contextmanager
def watching_launches(notice: Callable[[str], None]) -> Iterator[None]:
    """Calls `notice` with the kernel's name before each launch, compiled or interpreted."""
    if not has_triton():
        yield
        return
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    def noticing(kind: Any) -> Any:
        run = kind.run

        def run_noticed(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.fn.__module__.startswith("infercts.harness."):
                notice(self.fn.__name__)
            return run(self, *args, **kwargs)

        return patch.object(kind, "run", run_noticed)

    with noticing(JITFunction), noticing(InterpretedFunction):
        yield
