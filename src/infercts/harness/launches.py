"""Sees the Triton launches that a backend makes, or builds them for another GPU instead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from infercts.harness.autotuning import first_config_that
from infercts.harness.machine import has_triton
from infercts.targets import Target


@contextmanager
def watching_launches(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` before each launch, compiled or interpreted."""
    if not has_triton():
        yield
        return
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    def noticing(kind: Any) -> Any:
        run = kind.run

        def run_noticed(self: Any, *args: Any, **kwargs: Any) -> Any:
            notice()
            return run(self, *args, **kwargs)

        return patch.object(kind, "run", run_noticed)

    with noticing(JITFunction), noticing(InterpretedFunction):
        yield


@contextmanager
def compiling_for(target: Target) -> Iterator[list[Any]]:
    """Launches are built for `target`, with their true specialisation, and not run.

    Give each target a process of its own: Triton keeps state from one architecture to the next.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import Autotuner, JITFunction, driver

    if target.is_amd:
        gpu = GPUTarget("hip", target.arch, target.warp_size)
    else:
        gpu = GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.warp_size)
    absent_driver = SimpleNamespace(
        get_current_target=lambda: gpu,
        get_current_device=lambda: target.arch,
        get_current_stream=lambda _: 0,
    )
    kernels: list[Any] = []
    run = JITFunction.run

    def build(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernels.append(run(self, *args, warmup=True, **kwargs))
        return kernels[-1]

    def fits(kernel: Any) -> bool:
        return bool(kernel.metadata.shared <= target.shared_memory_bytes)

    def build_tuned(self: Any, *args: Any, **kwargs: Any) -> None:
        # On the card, the autotuner passes over configs that do not fit.
        before = len(kernels)
        kernels[before:] = [first_config_that(fits)(self, *args, **kwargs)]

    with (
        patch.object(driver, "_active", absent_driver),
        patch.object(JITFunction, "run", build),
        patch.object(Autotuner, "run", build_tuned),
    ):
        yield kernels
