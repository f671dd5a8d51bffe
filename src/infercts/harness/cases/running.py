"""Runs steps under their stage's serving conditions, and checks every launch."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from infercts.harness.cases.checks import saying
from infercts.harness.cases.graphs import replayed
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Redraw, Step, Steps
from infercts.harness.cases.timing_hazards import HAZARDS
from infercts.protocol import Condition

Run = Callable[[Stage, Steps], Iterator[float | None]]


class Witness(Protocol):
    def suspect(self, cause: str | None) -> None:
        """What it would mean if the device faulted or the process died from now on."""

    def is_interpreted(self) -> bool: ...


def run_steps(
    stage: Stage, steps: Steps, witness: Witness, redraws: int = 0
) -> Iterator[float | None]:
    """Gives the result of each check. A step finds the tensors as the one before left them.

    The first step's graph is also replayed on so many `redraws` of its contents.
    """
    for number, step in enumerate(steps(stage)):
        if number:
            stage.keep_outputs()
        if Condition.REUSE in stage:
            with stage.holding(step.other_contents):
                step.launch(step.plan())
        if Condition.UNMAPPED_EDGES in stage:
            returned = _launched_at_edges(stage, step, witness)
        else:
            returned = step.launch(step.plan())
        yield _checked(stage, step, returned)
        for condition, launches in HAZARDS.items():
            for returned in launches(stage, step) if condition in stage else ():
                with saying(f"That was a launch under {condition.value}. The first was right."):
                    bound_used = _checked(stage, step, returned)
                yield bound_used
        if Condition.GRAPH in stage:
            others = [Redraw(stage, steps, n + 1) for n in range(0 if number else redraws)]
            yield from replayed(stage, step, others)


def _checked(stage: Stage, step: Step, returned: Any) -> float | None:
    stage.verify()
    return step.check(returned)


def _launched_at_edges(stage: Stage, step: Step, witness: Witness) -> Any:
    """Again and again, with one more edge unmapped each time, so that a fault has one cause."""

    def launch() -> Any:
        stage.restore()
        returned = step.launch(step.plan())
        if stage.device.type == "cuda":
            torch.cuda.synchronize()
        return returned

    is_spared = witness.is_interpreted() and stage.open_edges()
    returned = None if is_spared else launch()
    while edges := stage.open_edges():
        # The interpreter is slow, and names the argument by itself.
        names = list(edges) if witness.is_interpreted() else list(edges)[:1]
        for name in names:
            edges[name].unmap_margin()
        where = {"end": "past the end", "start": "before the start"}[edges[names[0]].side]
        what = f"{where} of {' or '.join(names)}"
        witness.suspect(
            f"It reads or writes {what}, where the serving condition unmapped-edges leaves no "
            "memory; --without=unmapped-edges turns that off."
        )
        returned = _in_a_frame_named(f"unmapped memory {what}", launch)
        witness.suspect(None)
    return returned


def _in_a_frame_named(name: str, work: Callable[[], Any]) -> Any:
    """With no worker to outlive, the stack that a crash prints is all that can name the tensor."""

    def frame() -> Any:
        return work()

    frame.__code__ = frame.__code__.replace(co_name=name)
    return frame()
