"""Keeps a backend's changes to torch's global settings away from the suite's own arithmetic.

The backend still finds them as it left them, since its kernels may rely on that.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def _flushes_denormals() -> bool:
    smallest = 5e-324
    return smallest * 1.0 == 0.0  # the flag is the processor's, and torch cannot read it


def _default_device() -> torch.device | None:
    """None for the CPU: naming any device would slow every torch call."""
    device = torch.get_default_device()
    return None if device.type == "cpu" else device


def _autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (
        functools.partial(torch.is_autocast_enabled, device),
        functools.partial(torch.set_autocast_enabled, device),
    )


# From torch 2.9 each library has a setting of its own, which must agree with the overall one.
_MATMULS: list[Any] = [
    matmul
    for matmul in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None))
    if hasattr(matmul, "fp32_precision")
]


def _matmul_precision() -> list[str | None]:
    overall = None
    with suppress(RuntimeError):  # if they disagree
        overall = torch.get_float32_matmul_precision()
    return [overall, *(matmul.fp32_precision for matmul in _MATMULS)]


def _set_matmul_precision(settings: list[str | None]) -> None:
    if settings[0]:
        torch.set_float32_matmul_precision(settings[0])
    for matmul, precision in zip(_MATMULS, settings[1:], strict=True):
        matmul.fp32_precision = precision


# How each setting is read and written.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (_flushes_denormals, torch.set_flush_denormal),
    _autocast("cpu"),
    _autocast("cuda"),
    (_matmul_precision, _set_matmul_precision),
]
_left_by_backend: dict[int, Any] = {}  # by place in _SETTINGS, where it differs from the suite's


@contextmanager
def backends_settings() -> Iterator[None]:
    """For importing or calling a backend."""
    ours = [read() for read, _ in _SETTINGS]
    for index, value in _left_by_backend.items():
        _SETTINGS[index][1](value)
    try:
        yield
    finally:
        _left_by_backend.clear()
        for index, (read, write) in enumerate(_SETTINGS):
            if (value := read()) != ours[index]:
                _left_by_backend[index] = value
                write(ours[index])


class IsolatedBackend:
    """A backend's attributes. Its functions run under its own settings, and are noted as called."""

    def __init__(self, implementation: Any) -> None:
        self._implementation = implementation
        self.called: set[str] = set()
        # It is given a call's name, a function that makes the call, and the arguments.
        self.witness: Callable[[str, Callable[[], Any], Any, Any], Any] | None = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._implementation, name)
        if not callable(found):
            return found

        def call(*arguments: Any, **keywords: Any) -> Any:
            self.called.add(name)

            def launch() -> Any:
                with backends_settings():
                    return found(*arguments, **keywords)

            return self.witness(name, launch, arguments, keywords) if self.witness else launch()

        return call
