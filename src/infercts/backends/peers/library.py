"""Finds a library's entry points, and gathers their adapters into a backend."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from operator import attrgetter
from typing import Any, Literal

import torch

from infercts.protocol import Scope
from infercts.targets import Target
from infercts.targets.detect import detect_card


@functools.cache
def entry(name: str) -> Any:
    """The module attribute, or the torch operator, with this dotted name."""
    if name.startswith("torch.ops."):
        return attrgetter(name.removeprefix("torch."))(torch)
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def card() -> Target | None:
    """The GPU that kernels run on. None under the interpreter."""
    found = None if os.environ.get("TRITON_INTERPRET") == "1" else detect_card()
    return found.target if found else None


def on_gfx950() -> bool:
    target = card()
    return target is not None and target.arch == "gfx950"


def require_gpu(vendor: Literal["AMD", "NVIDIA"] | None = None) -> Target:
    target = card()
    if target is None or vendor == ("NVIDIA" if target.is_amd else "AMD"):
        raise RuntimeError(f"its kernels need {f'an {vendor}' if vendor else 'a'} GPU")
    return target


@dataclass(frozen=True)
class Requirement:
    """Modules that only some releases of a library have."""

    modules: tuple[str, ...]
    release: str  # the one to install, in words

    def unmet(self) -> str | None:
        absent = next((module for module in self.modules if not _imports(module)), None)
        return absent and f"it needs {self.release}, and {absent} is not installed"


def _imports(module: str) -> bool:
    """False only if it is absent. One that is there but broken raises."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as problem:
        if not f"{module}.".startswith(f"{problem.name}."):
            raise
        return False
    return True


@dataclass(frozen=True)
class Adapter:
    """One operation. Its function and hooks have the names that the protocol gives them."""

    function: Callable[..., Any]
    calls: tuple[str, ...]  # dotted names
    scope: Scope
    planner: Callable[..., Any] | None = None
    packer: Callable[..., Any] | None = None
    requires: Requirement | None = None  # without it, the backend lacks the operation
    more_hooks: tuple[Callable[..., Any], ...] = ()


@dataclass(frozen=True)
class Library:
    title: str
    package: str
    distribution: str
    switches: tuple[str, ...]

    def require(self) -> None:
        if not _imports(self.package):
            raise ImportError(f"it needs {self.title}, which is not installed")

    def version(self) -> str:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return "unknown"  # a source tree on the path


class Peer:
    """A backend with those of a library's operations that this machine can run."""

    library: Library

    def __init__(self) -> None:
        self.library.require()
        self.version = self.library.version()
        self.switches = self.library.switches
        self.supports: dict[str, Scope] = {}
        self.entry_points: dict[str, tuple[str, ...]] = {}
        self.why_left_out: dict[str, str] = {}
        for adapter in self.adapters():
            operation = adapter.function.__name__
            if adapter.requires and (reason := adapter.requires.unmet()):
                self.why_left_out[operation] = reason
                continue
            for name in adapter.calls:
                entry(name)  # a broken install is one error now, and not a failure of every case
            self.supports[operation] = adapter.scope
            self.entry_points[operation] = adapter.calls
            hooks = adapter.planner, adapter.packer, *adapter.more_hooks
            for function in filter(None, (adapter.function, *hooks)):
                setattr(self, function.__name__, function)

    def adapters(self) -> Iterable[Adapter]:
        raise NotImplementedError
