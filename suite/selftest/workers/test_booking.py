"""A case books its card's memory or waits its turn, so that a small card skips nothing."""

import os
import time

import pytest
import torch

from infercts.harness.cases import booking
from infercts.harness.cases.booking import Booking, NotBooked
from infercts.harness.cases.machine import Machine

pytestmark = pytest.mark.selftest
GIB = 2**30


def in_another_process(work):
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    return child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_large_cases_take_turns_and_a_death_frees_the_booking(tmp_path):
    name, began = str(tmp_path), tmp_path / "began"

    def hold_and_die():
        assert Booking(name, 11 * GIB).grow_to(9 * GIB)
        began.touch()
        time.sleep(0.5)
        began.unlink()

    child, own = in_another_process(hold_and_die), Booking(name, 11 * GIB)
    while not began.exists():
        time.sleep(0.01)
    assert (own.grow_to(2 * GIB), own.grow_to(9 * GIB)) == (True, False)
    own.wait_for(9 * GIB)
    assert not began.exists()
    assert own.grow_to(99 * GIB)  # more than there is: it takes all, and tries
    own.release()
    os.waitpid(child, 0)


def test_rig_books_what_was_short_and_starts_again(rig, monkeypatch):
    waits, shortages = [], [torch.OutOfMemoryError(), *[NotBooked(3 * GIB)] * 30]
    monkeypatch.setattr(booking.own, "wait_for", waits.append)
    monkeypatch.setattr("gc.collect", lambda: None)
    rig.machine = Machine(card="a card")

    def work():
        if shortages:
            raise shortages.pop()
        return "done"

    assert rig.when_there_is_room(work) == "done"
    assert waits == [4 * GIB] * 30 + [float("inf")]
