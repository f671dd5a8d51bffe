"""A step of an engine, and how every step is run under its stage's serving conditions."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.stage import Stage
from infercts.protocol import Condition


class Step:
    """One call of the backend, or a few in a row, whose tensors are on a stage."""

    # Another valid step's contents for some tensors, by name. The rest are zeroed for that step,
    # which runs just before under `reuse`, and is the one that a graph captures.
    other_contents: Mapping[str, Tensor] = {}

    def plan(self) -> Any:
        """Runs outside any graph, so it may wait for the device."""
        return None

    def launch(self, plan: Any) -> Any:
        raise NotImplementedError

    def check(self, returned: Any) -> float | None:
        """Raises Mismatch, or gives the largest fraction of a bound that was used, if any."""
        raise NotImplementedError


@dataclass
class PlainStep(Step):
    """A step with no plan, made of two functions."""

    call: Callable[[], Any]
    checker: Callable[[Any], float | None]

    def launch(self, plan: None) -> Any:
        return self.call()

    def check(self, returned: Any) -> float | None:
        return self.checker(returned)


Steps = Callable[[Stage], Iterable[Step]]


def run_steps(stage: Stage, steps: Steps) -> Iterator[float | None]:
    """Gives the result of each check. A step finds the tensors as the one before left them."""
    for number, step in enumerate(steps(stage)):
        if number:
            stage.keep_outputs()
        if Condition.REUSE in stage:
            with stage.holding(step.other_contents):
                step.launch(step.plan())
        yield _checked(stage, step, step.launch(step.plan()))
        if Condition.GRAPH in stage:
            yield from _replayed(stage, step)


def _checked(stage: Stage, step: Step, returned: Any) -> float | None:
    stage.verify()
    return step.check(returned)


def _replayed(stage: Stage, step: Step) -> Iterator[float | None]:
    with stage.holding(step.other_contents):
        plan = step.plan()
        # A wait for the device inside a capture spoils the process, so look for one first.
        with _host_waits_forbidden():
            step.launch(plan)
        plan, graph = step.plan(), torch.cuda.CUDAGraph()  # a used plan may hold what it has built
        with warnings.catch_warnings(), torch.cuda.graph(graph):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a step with no tokens
            returned = step.launch(plan)
    step.plan()
    graph.replay()
    yield _checked(stage, step, returned)


@contextmanager
def _host_waits_forbidden() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
