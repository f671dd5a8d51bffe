"""The conditions that change when a step's kernels run: late-writer, side-stream and busy-card.

Each launches a step that has just passed, so nothing is built while the timing matters. Each
yields what a launch returned, with its outputs in place, for the caller to check.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step
from infercts.protocol import Condition

_CYCLES_A_MILLISECOND = 2_000_000  # roughly
_DELAYS = 1, 4, 16  # milliseconds
_HEAD_START = 0.03  # of a neighbour, likewise


@cache
def other_stream() -> torch.cuda.Stream:
    """It does not wait for the default stream, nor that for it."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def _delay(milliseconds: float) -> torch.cuda.Event:
    """Holds up the current stream, and gives the event at which that ends."""
    torch.cuda._sleep(int(milliseconds * _CYCLES_A_MILLISECOND))  # type: ignore[no-untyped-call]
    end: torch.cuda.Event = torch.cuda.current_stream().record_event()
    return end


def _launched_behind_a_delay(
    stage: Stage,
    step: Step,
    prepare: Callable[[], Any],
    before: Callable[[], object],
    stream: torch.cuda.Stream | None = None,
) -> Iterator[Any]:
    """`prepare` gives the plan, and `before` is queued just ahead of the launch.

    If the host was slower than the delay, it is all tried again with a longer one.
    """
    for milliseconds in _DELAYS:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            plan = prepare()
            delay_end = _delay(milliseconds)
            before()
            returned = step.launch(plan)
            # The outputs as the stream's next kernel finds them. Later work must not count.
            found = {name: stage.buffers[name].rows.clone() for name in stage.writable}
            was_in_time = not delay_end.query()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        for name, rows in found.items():
            stage.buffers[name].rows.copy_(rows)
        yield returned
        if was_in_time:
            return


def _real_contents(stage: Stage) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A copy on the device of each tensor that changes from step to step, and where it belongs."""
    stage.restore()
    changing = (x.rows for name, x in stage.buffers.items() if name not in stage.constants)
    return [(rows.clone(memory_format=torch.contiguous_format), rows) for rows in changing]


def _make_stale(stage: Stage, step: Step) -> None:
    for name, buffer in stage.buffers.items():
        if name not in stage.constants:
            buffer.overwrite(step.other_contents.get(name))


def _late_writer(stage: Stage, step: Step) -> Iterator[Any]:
    from infercts.harness.cases.neighbours import late_writer

    write = late_writer(_real_contents(stage))

    def prepare() -> Any:
        write()
        plan = step.plan()
        _make_stale(stage, step)
        return plan

    for _ in range(2):
        yield from _launched_behind_a_delay(stage, step, prepare, write)


def _side_stream(stage: Stage, step: Step) -> Iterator[Any]:
    contents = _real_contents(stage)

    def write() -> None:
        for source, target in contents:
            target.copy_(source)

    def prepare() -> Any:
        _make_stale(stage, step)
        _delay(_DELAYS[0])
        write()
        plan = step.plan()  # which may wait for the stream, so the launch gets a delay of its own
        _make_stale(stage, step)
        return plan

    def write_and_hold_the_default_stream() -> None:
        write()
        torch.cuda.default_stream().wait_stream(other_stream())
        with torch.cuda.stream(torch.cuda.default_stream()):
            _delay(_DELAYS[1])

    # Work on the default stream first comes too early, and then too late.
    for before in write, write_and_hold_the_default_stream:
        yield from _launched_behind_a_delay(stage, step, prepare, before, other_stream())


def _busy_card(stage: Stage, step: Step) -> Iterator[Any]:
    from infercts.harness.cases.neighbours import Crowd

    crowd = Crowd(stage.device)
    crowd.launch(0)  # so that it is built

    def prepare() -> Any:
        stage.restore()
        return step.plan()

    def start_crowd(free_slots: int) -> None:
        other_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other_stream()):
            crowd.launch(free_slots)
        _delay(_HEAD_START)

    # The step's programs squeeze through one slot, then through a few, then share the bandwidth.
    for free_slots in 1, 5, crowd.slots // 2:
        yield from _launched_behind_a_delay(stage, step, prepare, partial(start_crowd, free_slots))


HAZARDS: dict[Condition, Callable[[Stage, Step], Iterator[Any]]] = {
    Condition.LATE_WRITER: _late_writer,
    Condition.SIDE_STREAM: _side_stream,
    Condition.BUSY_CARD: _busy_card,
}
