"""Runs Triton kernels on the CPU, under Triton's interpreter with corrections and checks.

This hooks Triton's private classes. The self-tests hold every hook, so they show when a new
Triton has moved one.
"""

import functools
import inspect
import os
import re
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from infercts.compiling.autotuning import first_config_that
from infercts.errors import InputError


def turn_on() -> None:
    """For good: a process that has interpreted cannot compile."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError(
            "Triton was imported before its interpreter could be turned on, probably by another "
            "pytest plugin; set TRITON_INTERPRET=1"
        )
    os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def install() -> None:
    """Turns it on, with the corrections."""
    turn_on()
    from triton.runtime import Autotuner, interpreter

    from infercts.harness.cases.interpreter import numerics, sanitizer, scaled_dot, speed

    speed.install(interpreter)
    numerics.install(interpreter)
    sanitizer.install(interpreter)
    scaled_dot.install(interpreter)
    Autotuner.run = first_config_that(lambda _: True)
    _allow_runtime_ranges(interpreter)
    _type_comparisons(interpreter)
    _obey_integer_annotations(interpreter)
    _hush_numpy(interpreter.GridExecutor)


def _allow_runtime_ranges(interpreter: ModuleType) -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index  # type: ignore[attr-defined]


def _type_comparisons(interpreter: ModuleType) -> None:
    """A comparison's result keeps its operands' type, so a scalar one spreads into no mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*args: Any) -> Any:
        result = binary_op(*args)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed


def _obey_integer_annotations(interpreter: ModuleType) -> None:
    """The compiler widens `stride: tl.int64`. The interpreter goes by its value, and overflows."""
    from triton.runtime.jit import KernelParam

    to_host, tl = interpreter.GridExecutor._init_args_hst, interpreter.tl

    def to_host_typed(self: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = to_host(self, args, kwargs)
        parameters = inspect.signature(self.fn).parameters

        def typed(name: str, value: Any) -> Any:
            if type(value) is not int or name not in parameters:
                return value
            declared = KernelParam(0, parameters[name], False, False).annotation_type
            if not re.fullmatch(r"[iu](8|16|32|64)", declared):
                return value
            dtype = tl.str_to_ty(declared, None)
            data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
            return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

        return [*map(typed, parameters, args)], {k: typed(k, v) for k, v in kwargs.items()}

    interpreter.GridExecutor._init_args_hst = to_host_typed


def _hush_numpy(executor: Any) -> None:
    """A GPU does not warn of infinities and NaN in lanes that the kernel then discards."""
    launch = executor.__call__

    def launch_quietly(self: Any, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return launch(self, *args, **kwargs)

    executor.__call__ = launch_quietly
