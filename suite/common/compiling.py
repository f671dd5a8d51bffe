"""Launches a backend's operations at their compile shapes, so that its kernels can be built.

A kernel's code depends on types, head sizes, page sizes and the kind of step, and not on the length
of a context. So those shapes have short contexts, except where a planner chooses by them.
"""

from collections.abc import Generator
from itertools import islice

import torch

from infercts.backends import load_backend
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.stage import Stage
from infercts.protocol import FAMILIES
from infercts.targets import Target
from suite.common.case import Context
from suite.families import OPERATIONS


def drive(
    backend_name: str, target: Target, subjects: list[str], is_quick: bool = False
) -> Generator[str, None, set[str]]:
    """Yields each shape's name and then launches it, unchecked. Returns the functions it called."""
    loaded = load_backend(backend_name)
    backend = IsolatedBackend(loaded.implementation)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    names = [name for subject in subjects for name in FAMILIES[subject].operations]
    for operation in (OPERATIONS[name] for name in names if name in loaded.scopes):
        context = Context(backend, loaded.scopes[operation.name], target)
        for name, case in islice(operation.compile_shapes.items(), 1 if is_quick else None):
            if not operation.fits(case, context):
                continue
            yield name
            if device.type == "cuda":
                torch.cuda.empty_cache()
            stage = Stage(loaded.allowed(operation.name, case.conditions), device, seed=0)
            for step in operation.steps_of(case.settled(context), 0, context)(stage):
                step.launch(step.plan())
                del step  # its pool may be gigabytes
    return backend.called
