"""Which worker gets which case."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from infercts.harness.workers.scheduling import Phase, Scheduler
from infercts.harness.workers.slots import Slot, Status

pytestmark = pytest.mark.selftest

PHASES = bytes([Phase.COMPILE] * 3 + [Phase.DRAWN] * 7 + [Phase.USUAL] * 400 + [Phase.ALONE] * 20)


class Node:
    """Like xdist's worker, it starts a case only once it knows the next, or that there is none."""

    def __init__(self):
        self.shutting_down, self.queue, self.ran = False, [], []
        self.send_runtest_some = self.queue.extend

    def shutdown(self):
        self.shutting_down = True


def run_on(cards):
    """Gives the cases that each worker ran, in their order."""
    nodes, turns = [Node() for _ in cards], random.Random(0)
    slots = [
        Slot(SimpleNamespace(place=card), Status(None, None, phases=PHASES), None, node)
        for card, node in zip(cards, nodes, strict=True)
    ]
    scheduler = Scheduler(slots, lambda _: "", pytest.fail)
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, list(map(str, range(len(PHASES)))))
    scheduler.schedule()
    while ready := [node for node in nodes if len(node.queue) > (not node.shutting_down)]:
        node = turns.choice(ready)
        node.ran.append(node.queue.pop(0))
        scheduler.mark_test_complete(node, node.ran[-1])
    assert sorted(case for node in nodes for case in node.ran) == list(range(len(PHASES)))
    return [node.ran for node in nodes]


def test_one_worker_keeps_the_order():
    assert run_on("a") == [list(range(len(PHASES)))]


def test_slow_cases_come_first_and_neighbours_stay_with_one_worker():
    for ran in run_on("aaaa"):
        phases = [PHASES[case] for case in ran]
        assert phases == sorted(phases)
        usual = [case for case in ran if PHASES[case] == Phase.USUAL]
        assert sum(later == earlier + 1 for earlier, later in pairwise(usual)) > 0.9 * len(usual)


def test_one_worker_of_each_card_runs_the_cases_that_have_it_alone():
    timers = [card for card, ran in zip("aaabb", run_on("aaabb"), strict=True) if ran[-1] >= 410]
    assert timers == ["a", "b"]
