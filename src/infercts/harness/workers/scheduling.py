"""Hands cases to xdist's workers.

xdist's own schedulers blame a case for a worker that died idle, and under `--dist each` drop a
card's cases at its second crash.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from infercts.harness.workers.slots import Slot

_CHUNKS_A_WORKER = 4  # neighbouring cases share kernels, so they are handed out in runs
_LONGEST_CHUNK = 12  # or one worker could end a minute after the others


@dataclass
class Lane:
    """Workers that run the selection once between them."""

    waiting: deque[int] = field(default_factory=deque)
    held: dict[Any, list[int]] = field(default_factory=dict)  # by node, in the order sent


class Scheduler:
    """Implements `xdist.scheduler.Scheduling`."""

    def __init__(
        self, slots: list[Slot], lane_of: Callable[[Slot], str], refuse: Callable[[str], None]
    ) -> None:
        self._slots, self._lane_of, self._refuse = slots, lane_of, refuse
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._nodes: dict[Any, Slot] = {}
        self._collection: list[str] | None = None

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
            self._collection = list(collection)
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
                        self._send(lane, node, 1)
                for node in lane.held:
                    self._top_up(lane, node)

    def _top_up(self, lane: Lane, node: Any) -> None:
        held = lane.held[node]
        # A worker starts a case only once it knows the next one, or that there is none.
        if node.shutting_down or len(held) > 1:
            return
        chunk = len(lane.waiting) // (len(lane.held) * _CHUNKS_A_WORKER)
        self._send(lane, node, max(min(chunk, _LONGEST_CHUNK), 2 - len(held)))
        if len(held) < 2:
            node.shutdown()

    def _send(self, lane: Lane, node: Any, count: int) -> None:
        if chunk := [lane.waiting.popleft() for _ in range(min(count, len(lane.waiting)))]:
            lane.held[node] += chunk
            with suppress(OSError):  # it has died, and `remove_node` will take these back
                node.send_runtest_some(chunk)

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
        lane.waiting.extendleft(reversed(held[1:] if begun else held))
        self.schedule()
        return status.case if begun and not status.retired else None
