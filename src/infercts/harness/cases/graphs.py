"""The condition `graph`: a step is captured on one set of contents, and replayed on others."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from infercts.harness.cases.checks import saying
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Redraw, Step, tensors_in

Returned = TypeVar("Returned")


def captured(work: Callable[[], Returned]) -> tuple[torch.cuda.CUDAGraph, Returned]:
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(), torch.cuda.graph(graph):
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a step with no tokens
        returned = work()
    return graph, returned


@contextmanager
def host_waits_forbidden() -> Iterator[None]:
    """A wait for the device inside a capture spoils the process, so one is looked for first."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def replayed(stage: Stage, step: Step, redraws: Sequence[Redraw]) -> Iterator[float | None]:
    """Gives the result of each check. Every case has three, and each redraw adds one."""
    with stage.holding(step.other_contents):
        plan = step.plan()
        with host_waits_forbidden():
            step.launch(plan)
        plan = step.plan()  # a used plan may hold what it has built
        graph, returned = captured(lambda: step.launch(plan))
    replays = 0

    def replay() -> Any:
        nonlocal replays
        step.plan()
        graph.replay()
        replays += 1
        return saying(f"That was replay {replays} of the graph.")

    def clear_outputs() -> None:
        for tensor in tensors_in(returned):
            tensor.zero_()
        for name in stage.writable if returned is None else stage.buffers:  # it may be one of them
            stage.buffers[name].restore()

    def outputs() -> list[torch.Tensor]:
        return [stage.buffers[name].rows for name in sorted(stage.writable)]

    def check_again() -> float | None:
        """The same bytes as before are right too, which spares the host a comparison."""
        is_known = right and returned is None and all(map(torch.equal, outputs(), right))
        return None if is_known else step.check(returned)

    with replay():
        stage.verify()
        bound_used = step.check(returned)
    yield bound_used
    right = [rows.clone() for rows in outputs()]
    for redraw in redraws:
        clear_outputs()
        redraw.copy_to(stage)
        with replay():
            bound_used = redraw.check({n: x.rows for n, x in stage.buffers.items()}, returned)
        yield bound_used
        stage.restore()
    clear_outputs()
    with replay():
        bound_used = check_again()
    yield bound_used
    with stage.holding(step.other_contents):  # no oracle has its answer, but it may leave a trace
        replay()
    clear_outputs()
    with replay():
        stage.verify()
        bound_used = check_again()
    yield bound_used
