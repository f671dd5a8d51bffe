"""The device that this process runs cases on, and the software around it."""

import functools
import importlib.util
import os
import platform
from dataclasses import dataclass
from typing import Any

import hypothesis
import msgspec
import torch
from packaging.version import Version

from infercts.backends import Backend
from infercts.errors import InputError
from infercts.harness.cases import interpreter
from infercts.harness.cases.resources import cores
from infercts.protocol import Condition
from infercts.provenance import backend_digest
from infercts.results.privacy import switch_value
from infercts.results.records import Device, Stack
from infercts.results.text import bounded
from infercts.targets import Target
from infercts.targets.detect import Card, detect_card, driver_version, installed_driver

_MOST_THREADS = 8
_OLDEST_TRITON = 3, 6
_FIRST_WITH_DEPENDENT_LAUNCH = 90


@dataclass(frozen=True)
class Machine:
    card: Card | None  # None where cases run on the CPU
    unusable_driver: str | None = None  # the vendor of a driver whose GPU torch does not see
    fault: str | None = None  # the error that a GPU gave when it was asked what it is
    hides_gpu: bool = False  # with TRITON_INTERPRET

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.card else "cpu")

    @property
    def card_name(self) -> str:
        return self.card.model if self.card else "cpu"

    def fit(self, target: Target) -> Target:
        """The target's parameters, as far as this machine can honour them."""
        if self.card is None:
            return target
        own = self.card.target
        if own.arch == target.arch:
            return own
        shared = min(own.shared_memory_bytes, target.shared_memory_bytes)
        # NVIDIA's compiler emulates FP4 matrix units; for AMD, Triton 3.6 does not.
        fp4_dot = "unpacked" if own.is_amd and own.fp4_dot == "unpacked" else target.fp4_dot
        return msgspec.structs.replace(
            target,
            shared_memory_bytes=shared,
            fp8=own.fp8,
            fp4_dot=fp4_dot,
        )

    def lacks(self, condition: Condition) -> str | None:
        """Why a condition that needs a GPU does not apply to this one."""
        if not self.card:
            return None
        own = self.card.target
        is_older = own.is_amd or int(own.arch.removeprefix("sm_")) < _FIRST_WITH_DEPENDENT_LAUNCH
        if condition is Condition.LATE_WRITER and is_older:
            return f"{own.arch} has no dependent launch"
        if condition in (Condition.LATE_WRITER, Condition.BUSY_CARD) and not has_triton():
            return f"the stack has no Triton, in which the kernel for {condition.value} is written"
        return None

    def probe(self) -> str | None:
        """Why the card cannot do even the simplest work."""
        try:
            if self.card and (total := int(torch.ones(64, device=self.device).sum())) != 64:
                return f"it sums 64 ones to {total}"
        except RuntimeError as problem:
            return _first_line(problem)
        return self.fault

    def is_broken(self) -> bool:
        """After a fault on the device, every later call in this process fails too."""
        try:
            if self.card:
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def stack(self, backend: Backend, seed: int, search_seed: int | None) -> Stack:
        device = None
        if self.card:
            own = self.card.target
            runtime = torch.version.hip or torch.version.cuda
            device = Device(
                name=own.description,
                arch=own.arch,
                compute_units=own.compute_units,
                memory_bytes=self.card.memory_bytes,
                driver=driver_version(self.card),
                runtime=f"{'ROCm' if own.is_amd else 'CUDA'} {runtime}",
                id=self.card.id,
                pci=self.card.pci,
            )
        return Stack(
            device=device,
            torch=str(torch.__version__),
            triton=_triton_version(),
            python=platform.python_version(),
            backend=bounded(backend.name),
            backend_version=backend.version and bounded(backend.version),
            backend_digest=backend_digest(backend.implementation),
            switches={name: switch_value(name, os.environ.get(name)) for name in backend.switches},
            seed=seed,
            search_seed=search_seed,
            hypothesis=hypothesis.__version__,
        )


def _first_line(problem: Exception) -> str:
    return str(problem).strip().partition("\n")[0] or type(problem).__name__


@functools.cache
def _triton_version() -> str | None:
    is_there = importlib.util.find_spec("triton") is not None
    return str(importlib.import_module("triton").__version__) if is_there else None


def has_triton() -> bool:
    """One that is new enough to use."""
    return (version := _triton_version()) is not None and Version(version).release >= _OLDEST_TRITON


def _refuse_triton_kernels() -> None:
    """A backend that defines one is told why it cannot run. Any other is left alone."""
    import triton

    jit, oldest = triton.jit, ".".join(map(str, _OLDEST_TRITON))

    def checked_jit(function: Any = None, **options: Any) -> Any:
        if function is None:
            return functools.partial(checked_jit, **options)
        if function.__module__.partition(".")[0] in ("torch", "triton"):
            return jit(function, **options)
        raise InputError(
            f"its Triton kernels need Triton {oldest} or later, and this is {_triton_version()}. "
            "Upgrade the stack, or test a backend without Triton kernels, such as --backend torch"
        )

    triton.jit = checked_jit


@functools.cache
def this_machine() -> Machine:
    """With no GPU this turns the interpreter on, so call it before a backend is imported."""
    # With a thread on every core, one busy core slows each small operation a hundredfold.
    torch.set_num_threads(max(1, min(cores() // 2, _MOST_THREADS, torch.get_num_threads())))
    on_purpose = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if torch.version.hip:  # a GPU fault would start a core dump, which can hang
        os.environ.setdefault("HSA_DISABLE_COREDUMP_ON_EXCEPTION", "1")
    card, fault = None, None
    try:
        if on_purpose:
            os.environ["TRITON_INTERPRET"] = "1"
        else:
            card = detect_card()
    except RuntimeError as problem:
        fault = _first_line(problem)
    if not card:
        interpreter.turn_on()  # before Triton is imported for its version
    if _triton_version() and not has_triton():
        _refuse_triton_kernels()
    if card:
        return Machine(card)
    if has_triton():
        interpreter.install()
    driver = installed_driver()
    return Machine(None, None if on_purpose else driver, fault, on_purpose and bool(driver))
