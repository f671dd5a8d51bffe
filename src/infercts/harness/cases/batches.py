"""Launches one step many times over, and judges every result without a wait for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.graphs import captured, host_waits_forbidden
from infercts.harness.cases.memory import allocate_bytes
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Redraw, Steps, tensors_in

_DRAWS = 2  # taken in turns, so that what the last launch left behind is never right
_FLOATS = torch.float16, torch.bfloat16, torch.float32


@dataclass
class Wrong:
    launch: int  # in its batch
    problem: Mismatch


def _copier(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], object]:
    """Copies contiguous bytes in one launch, and by words if it can, which is much quicker."""
    has_words = all(x.numel() % 4 == x.storage_offset() % 4 == 0 for x in (*targets, *sources))
    unit = torch.int32 if has_words else torch.uint8
    into, out_of = ([x.view(-1).view(unit) for x in side] for side in (targets, sources))
    return partial(torch._foreach_copy_, into, out_of) if targets else lambda: None


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class Batch:
    """Each launch starts from the same state, and its outputs are kept on the device.

    With `plans_anew` the planner runs before every launch. Otherwise the workspace is put back as
    the planner left it, which comes to the same for a backend that graphs can hold.
    """

    def __init__(self, stage: Stage, steps: Steps, launches: int, *, plans_anew: bool) -> None:
        self._stage, self.launches, self._plans_anew = stage, launches, plans_anew
        self._step = next(iter(steps(stage)))
        self._draws = [Redraw(stage, steps, draw) for draw in range(_DRAWS)]
        self._written = sorted(stage.writable)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._right: list[list[Tensor]] = []  # for each draw, outputs that its oracle has passed
        self.bound_used: float | None = None
        for draw in self._draws:
            draw.copy_to(stage)
            self._plan = self._step.plan()
            self._returned = self._step.launch(self._plan)
            outputs = self._outputs(self._returned)
            self._right.append([_bytes(output).clone() for output in outputs])
            stage_rows = {name: buffer.rows for name, buffer in stage.buffers.items()}
            self._note(draw.check(stage_rows, self._returned))
        self._shapes = [(output.dtype, output.shape) for output in outputs]
        self._kept = [
            allocate_bytes(launches * len(x), stage.device, 0).view(launches, len(x))
            for x in self._right[0]
        ]
        staged = outputs[: len(self._written)]
        self._keepers = [
            _copier([kept[launch] for kept in self._kept[: len(staged)]], staged)
            for launch in range(launches)
        ]
        for right in self._right:
            self._put_in_order([x[None] for x in right])
        self._resets = self._plan_resets()

    def _note(self, bound_used: float | None) -> None:
        if bound_used is not None:
            self.bound_used = max(bound_used, self.bound_used or 0)

    def _outputs(self, returned: Any) -> list[Tensor]:
        return [*(self._stage.buffers[name].rows for name in self._written), *tensors_in(returned)]

    def _shaped(self, number: int, raw: Tensor) -> Tensor:
        dtype, shape = self._shapes[number]
        return raw.view(dtype).view(shape)

    def _plan_resets(self) -> list[Callable[[], object]]:
        """For each draw, the copy that comes before a launch."""
        first, *others = (draw.contents for draw in self._draws)
        names = [
            name
            for name, rows in first.items()
            if name in self._written or not all(torch.equal(rows, x[name]) for x in others)
        ]
        self._step.plan()
        workspaces = (
            [] if self._plans_anew else [_bytes(x) for x in self._stage.workspaces() if x.numel()]
        )
        planned = [workspace.clone() for workspace in workspaces]
        targets = [self._stage.buffers[name].rows for name in names] + workspaces
        return [
            _copier(targets, [draw.contents[name] for name in names] + planned)
            for draw in self._draws
        ]

    def launch(self, count: int | None = None) -> None:
        for launch, keep in enumerate(self._keepers[:count]):
            self._resets[launch % _DRAWS]()
            plan = self._step.plan() if self._plans_anew else self._plan
            returned = self._step.launch(plan)
            keep()
            for number, tensor in enumerate(tensors_in(returned), len(self._written)):
                self._shaped(number, self._kept[number][launch]).copy_(tensor)

    def replay(self) -> None:
        """The same launches, from one graph."""
        if self._graph is None:
            with host_waits_forbidden():
                self.launch(1)
            self._graph, _ = captured(self.launch)
        self._graph.replay()

    def judge(self) -> list[Wrong]:
        """Only outputs that differ from the right ones, bit for bit, come to the host."""
        self._put_in_order(self._kept)
        differs = torch.stack(
            [
                (kept.unflatten(0, (-1, _DRAWS)) != torch.stack(right)).any(2).flatten()
                for kept, *right in zip(self._kept, *self._right, strict=True)
            ]
        ).cpu()
        wrong = []
        is_exact = torch.tensor([self._type_of(n) not in _FLOATS for n in range(len(differs))])
        for draw in range(_DRAWS):
            suspects = [n for n in differs.any(0).nonzero()[:, 0].tolist() if n % _DRAWS == draw]
            varying = [n for n in suspects if not differs[is_exact, n].any()]
            if varying and self._stay_within_bounds(draw, varying):
                suspects = sorted({*suspects} - {*varying})
            for number in suspects:
                if problem := self._problem_with(draw, [kept[number] for kept in self._kept]):
                    wrong.append(Wrong(number, problem))
        for kept in self._kept:
            kept.zero_()  # so that a replay which does nothing cannot pass
        return sorted(wrong, key=lambda it: it.launch)

    def check_inputs(self) -> None:
        """The guards and inputs of the stage, after all that has run on it."""
        for name, buffer in self._stage.buffers.items():
            first, *others = (draw.contents[name] for draw in self._draws)
            if not all(torch.equal(first, rows) for rows in others):
                buffer.restore()
        self._stage.verify()

    def _type_of(self, number: int) -> torch.dtype:
        if number < len(self._written):
            return self._stage.buffers[self._written[number]].tensor.dtype
        return self._shapes[number][0]

    def _put_in_order(self, stacks: Sequence[Tensor]) -> None:
        """Sorts the indices in rows whose order is free, as long as no -1 changes its place."""
        for name, stack in zip(self._written, stacks, strict=False):
            if name in self._stage.unordered:
                rows = self._stage.buffers[name].elements_in(stack)
                ordered = rows.sort(descending=True).values
                is_alike = ((ordered < 0) == (rows < 0)).all(-1, keepdim=True)
                rows.copy_(torch.where(is_alike, ordered, rows))

    def _stay_within_bounds(self, draw: int, launches: list[int]) -> bool:
        """A bound holds for each element apart. So all pass if the least and the greatest do."""
        for extreme in torch.amin, torch.amax:
            outputs = []
            for number, (kept, right) in enumerate(zip(self._kept, self._right[draw], strict=True)):
                if (dtype := self._type_of(number)) in _FLOATS:
                    varies = (kept[launches] != right).any(0).view(-1, dtype.itemsize).any(1)
                    ends = extreme(kept[launches].view(dtype), 0)
                    right = torch.where(varies, ends, right.view(dtype)).view(torch.uint8)
                outputs.append(right)
            if self._problem_with(draw, outputs):
                return False
        return True

    def _problem_with(self, draw: int, outputs: Sequence[Tensor]) -> Mismatch | None:
        shaped = [self._shaped(number, raw) for number, raw in enumerate(outputs)]
        for tensor, found in zip(
            tensors_in(self._returned), shaped[len(self._written) :], strict=True
        ):
            tensor.copy_(found)
        try:
            found_rows = dict(zip(self._written, shaped, strict=False))
            self._note(self._draws[draw].check(found_rows, self._returned))
        except Mismatch as problem:
            return problem
        return None
