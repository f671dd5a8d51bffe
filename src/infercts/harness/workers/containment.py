"""Keeps the harm that one case does from the next. These hooks run wherever cases run."""

import gc
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import msgspec
import pytest
import torch

from infercts.harness.cases import booking, edges
from infercts.harness.cases.machine import Machine, has_triton
from infercts.harness.cases.rig import CaseFailure
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT, Watchdog
from infercts.harness.workers.fleet import worker_input
from infercts.harness.workers.scheduling import Phase
from infercts.harness.workers.turns import Turns
from infercts.results.journal import Planned
from infercts.results.records import FailureKind, Stack

_LEFT_BROKEN = "The case left the device in an error state."
_LEFT_OVER_BYTES = 2**27
_ALONE = frozenset({"perf", "alone"})  # the markers of cases that get their card to themselves
PLAN = pytest.StashKey[Planned]()


def phase_of(item: pytest.Item) -> Phase:
    """Slow cases start first. Those that wait for all others on their card come last."""
    markers = {marker.name for marker in item.iter_markers()}
    if markers & _ALONE:
        return Phase.ALONE
    return next((phase for phase in Phase if phase.name.lower() in markers), Phase.USUAL)


class _Run(Protocol):
    config: pytest.Config
    machine: Machine
    watchdog: Watchdog
    time_budget: float | None

    def obstacle(self) -> str | None: ...
    def stack(self) -> Stack: ...


class Containment:
    def __init__(self, run: _Run) -> None:
        self._run, self._watchdog = run, run.watchdog
        self._given = worker_input(run.config)
        # For this run alone, since a self-test starts runs of its own while it has its turn.
        card, run_id = self._given.get("card"), os.environ.get("PYTEST_XDIST_TESTRUNUID")
        self._turns = Turns(f"{run_id} {card}") if card else None
        if card:
            booking.own = booking.Booking(f"{run_id} {card}", self._given["bookable_bytes"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        run, given = self._run, self._given
        if not given and (run.config.option.usepdb or run.config.option.trace):
            return
        self._watchdog.start(given.get("channel"), given.get("last_words"))
        if has_triton():
            self._watchdog.see_triton_builds()
        if not given:
            return
        self._watchdog.tell(limits=self._watchdog.limits)
        self._watchdog.built.update(given["hung_at_first"])
        fault = run.machine.probe()
        if given["had_card"] and not run.machine.card:
            fault = fault or "torch no longer sees it"
        if fault:
            self._leave(fault=f"the card does not work: {fault}")
        if obstacle := run.obstacle():
            self._leave(fault=obstacle)
        self._watchdog.tell(stack=msgspec.to_builtins(run.stack()))

    def _leave(self, **news: Any) -> None:
        self._watchdog.tell(**news)
        os._exit(1)  # an orderly exit would wait for the device

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        plan, phases = self._run.config.stash.get(PLAN, None), bytes(map(phase_of, session.items))
        self._watchdog.tell(plan=plan and msgspec.json.encode(plan), phases=phases, limit=None)

    @contextmanager
    def _turn_of(self, item: pytest.Item) -> Iterator[None]:
        """The case has not begun, so its clock stands still and no death is blamed on it."""
        markers = {marker.name for marker in item.iter_markers()}
        if not self._turns or ("compile" in markers and not markers & {"silicon", "perf"}):
            yield
            return
        is_alone, gate = bool(markers & _ALONE), self._run.config.option.alone_after
        while is_alone and gate and not Path(gate).exists():
            time.sleep(0.05)
        # A worker that is stuck in a driver cannot be killed, and never gives its turn back.
        longest = self._watchdog.limits[BUILD_TIMEOUT] + (self._run.time_budget or 0)
        self._watchdog.watch(BUILD_TIMEOUT, longest * (self._given["neighbours"] + 1))
        with self._turns.taking(alone=is_alone):
            yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._turn_of(item):
            return (yield from self._watched(item))

    def _watched(self, item: pytest.Item) -> Generator[None, object, object]:
        self._watchdog.tell(
            case=item.nodeid, operation=None, example=None, worked=True, suspected=None
        )
        builds = item.get_closest_marker("compile") or item.get_closest_marker("selftest")
        self._watchdog.watch(BUILD_TIMEOUT if builds else CASE_TIMEOUT)
        try:
            done = yield
            if not (broken := self._run.machine.is_broken()) and self._run.machine.card:
                if torch.cuda.memory_allocated() > _LEFT_OVER_BYTES:
                    gc.collect()  # a failure's traceback holds its tensors in a cycle
                edges.free_unused()
                torch.cuda.empty_cache()  # or an idle worker would keep the others' memory
        finally:
            booking.own.release()
            self._watchdog.watch(None)
        if broken and self._given:
            self._leave(retired=True)
        if broken:
            item.session.shouldstop = (
                f"{item.nodeid} left the device in an error state; with -n 1 the rest would run"
            )
        self._watchdog.tell(case=None)
        return done

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        """A GPU reports a fault late, so without this wait the next case would get the blame."""
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            if not self._run.machine.is_broken():
                raise
            raise CaseFailure(_LEFT_BROKEN, FailureKind.ERROR) from None
        if self._run.machine.is_broken():
            raise CaseFailure(_LEFT_BROKEN, FailureKind.ERROR)

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self) -> None:
        self._watchdog.watch_afresh()  # pytest has just cancelled faulthandler's timer
