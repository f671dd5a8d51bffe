"""Launches a step for a long time: for wrong results that are rare, and for memory that grows."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

import torch

from infercts.harness.cases import health
from infercts.harness.cases.batches import Batch, Wrong
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.machine import Machine
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Steps
from infercts.protocol import Condition
from infercts.targets.detect import Card

BATCH_LAUNCHES, _BATCH_LAUNCHES_ON_CPU = 256, 2
_LAUNCHES_A_PLAN = 16  # while other workers wait, since a plan can take ten launches' time
SPANS = 4  # into which a run is cut, with a reading of the memory after each
Readings = dict[str, int]  # bytes in use, by who counts them


def _memory_in_use(card: Card, has_card_alone: bool) -> Readings:
    """The driver's count is of this process, or of the whole card if nothing else runs there."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    used = total - free if has_card_alone else health.process_bytes(card)
    counts = {"torch": torch.cuda.memory_allocated()}
    return counts | ({"the driver": used - torch.cuda.memory_reserved()} if used else {})


def assert_no_growth(readings: Sequence[Readings], launches: int) -> None:
    """A cache that fills once is no leak, so the count must rise in all spans but one."""
    for counter in readings[0]:
        counts = [reading[counter] for reading in readings if counter in reading]
        rises = sum(later > earlier for earlier, later in pairwise(counts))
        if rises >= SPANS - 1 and counts[-1] > counts[0]:
            raise Mismatch(
                f"memory in use grew by {counts[-1] - counts[0]:,} bytes in {launches:,} launches, "
                f"as {counter} counts it"
            )


@dataclass
class Tally:
    """What the launches of one case have come to, over all its shapes."""

    launches: int = 0
    from_graphs: int = 0  # of those
    wrong: int = 0
    microseconds: list[float] = field(default_factory=list)  # of a launch, at each shape

    def figures(self) -> dict[str, float]:
        counts = {"launches": self.launches, "from_graphs": self.from_graphs, "wrong": self.wrong}
        return counts | (
            {"launch_microseconds": sum(self.microseconds)} if self.microseconds else {}
        )


@dataclass(kw_only=True)
class Endurance:
    """Its methods take the place of the rig's usual launches, for one shape at a time."""

    machine: Machine
    plans_anew: bool  # see Batch
    still_alive: Callable[[], None]  # each batch has a case's time
    tally: Tally = field(default_factory=Tally)

    def _batch(self, stage: Stage, steps: Steps) -> Batch:
        launches = BATCH_LAUNCHES if self.machine.card else _BATCH_LAUNCHES_ON_CPU
        return Batch(stage, steps, launches, plans_anew=self.plans_anew)

    def _read_memory(self, readings: list[Readings], has_card_alone: bool = False) -> None:
        if not (card := self.machine.card):
            readings.append({})
            return
        now = _memory_in_use(card, has_card_alone)
        if readings and now != readings[-1]:  # garbage is no leak, but collecting it is slow
            gc.collect()
            now = _memory_in_use(card, has_card_alone)
        readings.append(now)

    def _round(
        self, stage: Stage, batch: Batch, before: Callable[[], object] = lambda: None
    ) -> Iterator[Mismatch]:
        """A batch of plain launches, and one from a graph where a graph can hold the step."""
        ways = {"plain": batch.launch} | ({"from a graph": batch.replay} if _graphs(stage) else {})
        for way, launch in ways.items():
            before()
            launch()
            wrong, first = batch.judge(), self.tally.launches + 1
            self.tally.launches += batch.launches
            self.tally.from_graphs += batch.launches * (launch == batch.replay)
            self.tally.wrong += len(wrong)
            self.still_alive()
            yield from (_placed(it, first, way) for it in wrong[:1])

    def for_launches(self, least: int, stage: Stage, steps: Steps) -> Iterator[float | None]:
        """At least so many plain launches, and as many from graphs. It ends at a wrong result."""
        batch, before = self._batch(stage, steps), self.tally.launches
        readings: list[Readings] = []
        rounds = -(-least // (batch.launches * SPANS))
        for count in 1, *[rounds] * SPANS:  # the first builds and allocates what lasts
            for _ in range(count):
                for problem in self._round(stage, batch):
                    raise problem
            self._read_memory(readings)
        batch.check_inputs()
        assert_no_growth(readings, self.tally.launches - before)
        yield batch.bound_used

    def alone(self, least: int, stage: Stage, steps: Steps) -> Iterator[float | None]:
        """Plain launches on a card that no other worker uses, whose free memory must not shrink."""
        step, each = next(iter(steps(stage))), -(-least // SPANS)
        readings: list[Readings] = []
        planned: list[torch.Tensor] = []  # the workspaces, which a launch may use up
        for count in 1, *[each] * SPANS:
            for launch in range(count):
                if self.plans_anew or launch % _LAUNCHES_A_PLAN == 0:
                    plan = step.plan()
                    planned = planned or [x.clone() for x in stage.workspaces()]
                elif planned:
                    torch._foreach_copy_(stage.workspaces(), planned)
                step.launch(plan)
            self._read_memory(readings, has_card_alone=True)
            self.still_alive()
        self.tally.launches += each * SPANS
        assert_no_growth(readings, each * SPANS)
        yield None

    def until(
        self, deadline: float, load: Callable[[], object], stage: Stage, steps: Steps
    ) -> Iterator[float | None]:
        """Under load, until that monotonic time. It counts wrong results, and goes on."""
        batch, before = self._batch(stage, steps), self.tally.launches
        first_wrong, times = None, []
        readings: list[Readings] = []
        began = time.monotonic()
        for span in range(SPANS + 1):
            end, is_first = began + (deadline - began) * span / SPANS, True
            while is_first or time.monotonic() < end:
                is_first = False
                for problem in self._round(stage, batch, load):
                    first_wrong = first_wrong or problem
                times += [_microseconds(batch)] if _graphs(stage) else []
            self._read_memory(readings)
        self.tally.microseconds += [median(times)] if times else []
        if first_wrong:
            raise first_wrong
        batch.check_inputs()
        assert_no_growth(readings, self.tally.launches - before)
        yield batch.bound_used


def _graphs(stage: Stage) -> bool:
    return Condition.GRAPH in stage


def _placed(wrong: Wrong, first: int, way: str) -> Mismatch:
    where = f"That was launch {first + wrong.launch:,} ({way}). The first was right."
    wrong.problem.args = (f"{wrong.problem}\n{where}",)
    return wrong.problem


def _microseconds(batch: Batch) -> float:
    """Of one launch in a graph, with the copies around it, just after the load has ended."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    start.record()
    batch.replay()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end) / batch.launches)
