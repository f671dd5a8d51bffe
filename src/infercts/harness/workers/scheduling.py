"""Hands cases to xdist's workers.

xdist's own schedulers blame a case for a worker that died idle, and under `--dist each` drop a
card's cases at its second crash.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby
from typing import Any

from infercts.harness.workers.slots import Slot

# A worker starts a case only once it knows the next one, or that there is none. With a third in
# hand, it need not wait for the controller between quick cases.
_LEAST_HELD, _USUALLY_HELD = 2, 3


class Phase(IntEnum):
    """The collection is in this order. The first three are named after their markers."""

    COMPILE = 0
    ENDURANCE = 1
    DRAWN = 2
    USUAL = 3
    ALONE = 4


@dataclass
class Lane:
    """Workers that run the selection once between them."""

    waiting: list[int] = field(default_factory=list)  # in rising order
    held: dict[Any, list[int]] = field(default_factory=dict)  # by node, in the order sent
    last_sent: dict[Any, int] = field(default_factory=dict)

    def usual_case_for(self, node: Any, end: int) -> int:
        """Of those before `end`. Each worker goes through a stretch of its own.

        Neighbouring cases share kernels, which workers side by side would each build and load.
        """
        following = {case + 1: it for it, case in self.last_sent.items() if it in self.held}
        waiting = self.waiting[: bisect_left(self.waiting, end)]
        own = self.last_sent.get(node, end) + 1
        if (place := bisect_left(waiting, own)) < len(waiting) and waiting[place] == own:
            return own
        stretches = [
            [case for _, case in stretch]
            for _, stretch in groupby(enumerate(waiting), lambda pair: pair[1] - pair[0])
        ]
        free = (x[len(x) // 2 :] if x[0] in following else x for x in stretches)
        return max(free, key=len)[0]


class Scheduler:
    """Implements `xdist.scheduler.Scheduling`."""

    def __init__(
        self, slots: list[Slot], lane_of: Callable[[Slot], str], refuse: Callable[[str], None]
    ) -> None:
        self._slots, self._lane_of, self._refuse = slots, lane_of, refuse
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._nodes: dict[Any, Slot] = {}
        self._collection: list[str] | None = None
        self._phases = b""  # of each case
        self._timers: dict[str, Slot] = {}  # by card: the one that runs its cases of Phase.ALONE

    @property
    def nodes(self) -> list[Any]:
        return list(self._nodes)

    @property
    def collection_is_completed(self) -> bool:
        return all(slot.collected or slot.node is None for slot in self._slots)

    @property
    def has_pending(self) -> bool:
        return any(lane.waiting or any(lane.held.values()) for lane in self._lanes.values())

    @property
    def tests_finished(self) -> bool:
        """xdist then shuts every worker down, which lets each run the one case that it holds."""
        lanes = [self._lane(slot) for slot in self._slots if slot.node is not None]
        return self.collection_is_completed and not any(
            lane.waiting or any(len(held) > 1 for held in lane.held.values()) for lane in lanes
        )

    def _lane(self, slot: Slot) -> Lane:
        return self._lanes[self._lane_of(slot)]

    def has_work_for(self, slot: Slot) -> bool:
        return not slot.collected or bool(self._lane(slot).waiting)

    def add_node(self, node: Any) -> None:
        self._nodes[node] = next(slot for slot in self._slots if slot.node is node)

    def add_node_collection(self, node: Any, collection: Sequence[str], *_: object) -> None:
        slot = self._nodes[node]
        slot.collected = True
        if self._collection is None:
            self._collection, self._phases = list(collection), slot.status.phases
            for name in {self._lane_of(slot) for slot in self._slots}:
                self._lanes[name].waiting.extend(range(len(collection)))
        if list(collection) == self._collection:
            self._lane(slot).held[node] = []
            return
        odd = sorted(set(collection) ^ set(self._collection)) or ["their order"]
        self._refuse(f"workers collected different cases, such as {odd[0]}")
        node.shutdown()

    def schedule(self) -> None:
        if self.collection_is_completed:
            for lane in self._lanes.values():
                for node, held in lane.held.items():  # the slowest cases come first, one for each
                    if not held and not node.shutting_down:
                        self._send_next(lane, node)
                for node in lane.held:
                    self._top_up(lane, node)

    def _top_up(self, lane: Lane, node: Any) -> None:
        if node.shutting_down:
            return
        held = lane.held[node]
        is_quick = all(self._phases[case] == Phase.USUAL for case in held + lane.waiting[:1])
        has_plenty = len(lane.waiting) > len(lane.held) * _USUALLY_HELD
        for _ in range(len(held), _USUALLY_HELD if is_quick and has_plenty else _LEAST_HELD):
            self._send_next(lane, node)
        if len(held) < _LEAST_HELD:
            node.shutdown()

    def _send_next(self, lane: Lane, node: Any) -> None:
        if not lane.waiting:
            return
        case = lane.waiting[0]
        if self._phases[case] == Phase.USUAL:
            case = lane.usual_case_for(node, bisect_left(self._phases, Phase.ALONE))
        elif self._phases[case] == Phase.ALONE and not self._is_timer(self._nodes[node]):
            return
        lane.waiting.remove(case)
        lane.held[node].append(case)
        lane.last_sent[node] = case
        with suppress(OSError):  # it has died, and `remove_node` will take the case back
            node.send_runtest_some([case])

    def _is_timer(self, slot: Slot) -> bool:
        """Such cases take turns anyway, and each further worker would measure the card anew."""
        timer = self._timers.get(slot.worker.place)
        if timer is None or timer.node is None:
            timer = self._timers[slot.worker.place] = slot
        return timer is slot

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        if node in self._nodes:
            lane = self._lane(self._nodes[node])
            lane.held[node].remove(item_index)
            self._top_up(lane, node)

    def remove_node(self, node: Any) -> str | None:
        """Returns the case that the worker died in."""
        slot = self._nodes.pop(node)
        lane, status = self._lane(slot), slot.status
        held = lane.held.pop(node, [])
        begun = held and self._collection and self._collection[held[0]] == status.case
        for case in held[1:] if begun else held:
            insort(lane.waiting, case)
        self.schedule()
        return status.case if begun and not status.retired else None
