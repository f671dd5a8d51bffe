"""Calls at serving shapes, which are timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple

import torch
from torch import Tensor

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step
from suite.common.batching import int32
from suite.common.case import Case, Context

Unit = Literal["bf16", "fp8", "fp4"]
_SAMPLE = 3


class Work(NamedTuple):
    """The least that a call must do."""

    moved_bytes: int
    operations: int = 0
    unit: Unit = "bf16"  # the operands' type, which decides the matrix unit that does them


@dataclass(frozen=True)
class Workload(Generic[Case]):
    case: Case
    work: Work
    # In place of the operation's own steps, where the host is too slow to draw and check it all:
    # a step that draws its inputs on the device, and checks a sample of its outputs.
    step: Callable[[Stage, Case, Context], Step] | None = None
    # The fraction of the floor's speed that the builtin kernels must reach: by target, or by a word
    # of a card's name, which comes first.
    must_reach: Mapping[str, float] = field(default_factory=dict)
    # `infercts bench` sums up each group's ratios to the peers. By default it is the operation.
    group: str | None = None


class DeviceDraws:
    """Not from the run's seed: a time can depend on the data, and is compared with a record."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._generator = stage, torch.Generator(stage.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._stage.unguarded(shape, dtype).normal_(generator=self._generator)

    def bytes(self, low: int, high: int, *shape: int) -> Tensor:
        empty = self._stage.unguarded(shape, torch.uint8)
        return empty.random_(low, high, generator=self._generator)

    def ints(self, values: Sequence[int]) -> Tensor:
        return self._stage.unguarded([len(values)], torch.int32).copy_(int32(values))

    def block_table(self, lengths: Sequence[int], page_size: int) -> tuple[Tensor, int]:
        """Of shuffled pages; and their count."""
        counts = [-(-length // page_size) for length in lengths]
        pages = torch.randperm(sum(counts), generator=self._generator, device=self._stage.device)
        rows = list(torch.split(pages.int(), counts))
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), sum(counts)


def sample(count: int) -> list[int]:
    """The first, the last and some between: as much as an oracle has time for."""
    return sorted({n * (count - 1) // (_SAMPLE - 1) for n in range(_SAMPLE)})


def assert_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise Mismatch(f"{int((~values.isfinite()).sum())} elements of {name} are not finite")
