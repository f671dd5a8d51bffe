"""Turns each Triton launch into a build for a target, with the launch's true specialisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction, driver

from infercts.compiling.autotuning import first_config_that
from infercts.compiling.resources import measure
from infercts.errors import root_cause, worded
from infercts.results.builds import Build
from infercts.targets import Target

_ERROR_LINES = 12


class Capture:
    def __init__(self, target: Target) -> None:
        self.shape, self._target = "", target
        self._launched: list[tuple[str, Build]] = []  # each with what tells it from the others
        self._run = JITFunction.run

    @property
    def builds(self) -> list[Build]:
        distinct: dict[str, Build] = {}
        for identity, build in self._launched:
            distinct.setdefault(identity, build)
        return list(distinct.values())

    def build(self, function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        try:
            kernel = self._run(function, *args, warmup=True, **kwargs)
        except Exception as problem:
            cause = "\n".join(worded(root_cause(problem)).splitlines()[-_ERROR_LINES:])
            what = f"does not compile for {self._target.arch}: {cause}"
            failed = Build(kernel=function.fn.__name__, shape=self.shape, problem=what)
            self._launched.append((failed.kernel + what, failed))
            return None
        known = dict(self._launched).get(kernel.hash)
        self._launched.append((kernel.hash, known or measure(kernel, self._target, self.shape)))
        kernel.n_regs = kernel.n_spills = 0  # which loading would set, and some wrappers read
        kernel._init_handles = lambda: None
        return kernel

    def build_tuned(self, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """On the card, the autotuner passes over configs that do not fit."""
        before = len(self._launched)
        run = first_config_that(lambda _: self._launched[-1][1].problem is None)
        kernel = run(tuner, *args, **kwargs)
        del self._launched[before:-1]
        return kernel


def _absent_driver(target: Target) -> SimpleNamespace:
    if target.is_amd:
        gpu = GPUTarget("hip", target.arch, target.warp_size)
    else:
        gpu = GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.warp_size)
    properties = {
        "max_shared_mem": target.shared_memory_bytes,
        "multiprocessor_count": target.compute_units,
        "warpSize": target.warp_size,
        "arch": target.arch,
    }
    return SimpleNamespace(
        get_current_target=lambda: gpu,
        get_current_device=lambda: 0,
        get_current_stream=lambda _=None: 0,
        utils=SimpleNamespace(get_device_properties=lambda _=None: properties),
    )


@contextmanager
def compiling_for(target: Target) -> Iterator[Capture]:
    """For one target in a process's life."""
    capture = Capture(target)
    # Libraries ask each vendor's driver, and vLLM turns Triton off unless just one is active.
    for vendor, backend in backends.items():
        is_here = vendor == ("amd" if target.is_amd else "nvidia")
        backend.driver.is_active = staticmethod(partial(bool, is_here))
    with (
        patch.object(driver, "_active", _absent_driver(target)),
        patch.object(JITFunction, "run", lambda *a, **kw: capture.build(*a, **kw)),
        patch.object(Autotuner, "run", lambda *a, **kw: capture.build_tuned(*a, **kw)),
    ):
        yield capture
