"""A step of an engine: its plan, its launch and its check."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from torch import Tensor

from infercts.harness.cases.stage import Stage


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


class Redraw:
    """The first step again, on a stage of its own, with other values in tensors of the same shape.

    Its contents can be launched on the first stage, and its oracle then judges the outputs.
    """

    def __init__(self, like: Stage, steps: Steps, draw: int) -> None:
        self._stage = like.redrawn(draw)
        self._step = next(iter(steps(self._stage)))
        self.contents = {name: x.rows.clone() for name, x in self._stage.buffers.items()}

    def copy_to(self, stage: Stage) -> None:
        for name, rows in self.contents.items():
            stage.buffers[name].rows.copy_(rows)

    def check(self, found: Mapping[str, Tensor], returned: Any) -> float | None:
        """`found` has the rows of the tensors that a launch may have changed, by name."""
        for name, rows in found.items():
            self._stage.buffers[name].rows.copy_(rows)
        self._stage.verify()
        return self._step.check(returned)


def tensors_in(returned: Any) -> list[Tensor]:
    """An operation that must allocate its outputs returns a tensor, or a record of some."""
    if is_dataclass(returned):
        returned = list(vars(returned).values())
    parts = returned if isinstance(returned, list | tuple) else [returned]
    return [part for part in parts if isinstance(part, Tensor)]
