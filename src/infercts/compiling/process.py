"""Each build gets a process: Triton keeps state from one architecture, or the interpreter, on."""

import inspect
import multiprocessing
import os
import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from infercts.compiling.table import problems_of
from infercts.errors import InputError, worded
from infercts.results.builds import Build
from infercts.targets import Target


class Compiled(NamedTuple):
    builds: list[Build]
    error: str = ""  # that ended the launch early
    returned: Any = None  # by a launch that is a generator

    @property
    def problems(self) -> list[str]:
        return problems_of(self.builds) + [self.error] * bool(self.error)


def build_in_subprocess(
    launch: Callable[[], object], target: Target, *, hide_gpus: bool = True, is_here: bool = False
) -> Compiled:
    """A `launch` that is a generator yields a name for each shape, before it launches that.

    If the target's card `is_here`, the builds go into the cache from which its cases load them.
    """
    try:
        pickled = pickle.dumps(launch)
    except (pickle.PicklingError, AttributeError, TypeError) as problem:
        raise InputError(
            f"launch must be a module's function, or a functools.partial of one: {problem}"
        ) from None
    home = Path(os.environ.get("TRITON_HOME") or Path.home())
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    cache = cache if is_here else cache / target.arch
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        # A thread for each core would wait for the cores that other workers hold.
        with patch.dict(os.environ, TRITON_CACHE_DIR=str(cache), OMP_NUM_THREADS="1"):
            os.environ.pop("TRITON_INTERPRET", None)
            if hide_gpus:  # so that tensors take none of their memory
                os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")
            work = process.submit(_build_here, pickled, target)
        try:
            return work.result()
        except BrokenProcessPool:
            return Compiled([], f"the process that builds for {target.arch} died")


def _build_here(pickled: bytes, target: Target) -> Compiled:
    from infercts.compiling.capture import compiling_for
    from infercts.compiling.fake_device import faking_device

    with compiling_for(target) as capture, faking_device(target):
        try:
            # Unpickling imports the kernels, which may already ask what card this is.
            shapes = pickle.loads(pickled)()
            while inspect.isgenerator(shapes):
                capture.shape = str(next(shapes))
        except StopIteration as end:
            return Compiled(capture.builds, returned=end.value)
        except Exception as problem:
            place = traceback.extract_tb(problem.__traceback__)[-1]
            where = f"{capture.shape or 'the launch'} raised at {Path(place.filename).name}"
            error = f"{where}:{place.lineno}: {worded(problem)}"
            return Compiled(capture.builds, error)
    return Compiled(capture.builds)
