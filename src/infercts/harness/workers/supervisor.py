"""Starts workers, replaces those that die, says why, and gives up on a card that is dead."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import execnet
import msgspec
import pytest

from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT, Watchdog
from infercts.harness.workers.fleet import WRITE_NOTHING, Worker, arguments_for, send_no_files
from infercts.harness.workers.scheduling import Scheduler
from infercts.harness.workers.slots import Slot, Status
from infercts.results.journal import Finished, as_line
from infercts.results.records import Case, Example, FailureKind, Outcome
from infercts.results.text import bounded

_STARTS_TRIED = 2  # one may fail only because other workers fill the card
_LEAST_START_SECONDS = 120
_GRACE_SECONDS = 3, 30  # the least and the most, for a worker to end itself after a hang


class Supervisor:
    def __init__(
        self,
        config: pytest.Config,
        workers: list[Worker],
        *,
        watchdog: Watchdog,
        has_card: bool,
        worker_input: dict[str, Any],
        complain: Callable[[str], None],
        rerun_command: Callable[..., str],
    ) -> None:
        self._config, self._watchdog, self._has_card = config, watchdog, has_card
        self._worker_input, self._complain, self._rerun_command = (
            worker_input,
            complain,
            rerun_command,
        )
        self._slots: list[Slot] = []
        self._workers = workers
        each = self._config.option.dist == "each"
        self._scheduler = Scheduler(self._slots, lambda s: s.worker.place if each else "", complain)
        self._scratch = tempfile.TemporaryDirectory(prefix="infercts-")
        self._hung_at_first: set[str] = set()
        self._over = threading.Event()
        self._replacing: Slot | None = None

    @property
    def _session(self) -> Any:
        return self._config.pluginmanager.get_plugin("dsession")

    def _slot(self, node: Any) -> Slot:
        return next(slot for slot in self._slots if slot.node is node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self) -> Scheduler:
        # xdist has no hook for deciding whether a worker is replaced.
        clone = self._session._clone_node
        self._session._clone_node = lambda node: self._replace(self._slot(node), clone)
        threading.Thread(target=self._abandon_the_unresponsive, daemon=True).start()
        return self._scheduler

    def _starting(self) -> Worker:
        """xdist starts workers one at a time, in their order."""
        return self._replacing.worker if self._replacing else self._workers[len(self._slots)]

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if self._starting().host:
            gateway.remote_exec(WRITE_NOTHING).waitclose()

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        for spec, worker in zip(specs, self._workers, strict=True):
            spec.env.update(worker.gpu.variables if worker.gpu else {})
            spec.chdir = execnet.XSpec(worker.spec).chdir  # xdist would make a folder on each host
        send_no_files(
            self._session.nodemanager, lambda: arguments_for(self._config, self._starting().kit)
        )

    def pytest_configure_node(self, node: Any) -> None:
        worker, slot = self._starting(), self._replacing
        # Importing a backend may build it, but only the first time.
        limit = CASE_TIMEOUT if slot else BUILD_TIMEOUT
        status = Status(limit, max(self._watchdog.limits[limit], _LEAST_START_SECONDS))
        if slot is None:
            last_words = None if worker.host else Path(self._scratch.name, node.gateway.id)
            slot = Slot(worker, status, last_words)
            slot.had_card = worker.spec == "popen" and self._has_card
            self._slots.append(slot)
        slot.node, slot.status, node.slot = node, status, slot
        if slot.last_words:
            slot.last_words.write_text("")
        channel = node.gateway.newchannel()
        channel.setcallback(status.hear)
        on_its_host = sum(other.host == worker.host for other in self._workers)
        on_its_card = sum(other.place == worker.place for other in self._workers)
        on_its_card *= self._config.option.runs
        node.workerinput["infercts"] = {
            "channel": channel,
            "last_words": slot.last_words and str(slot.last_words),
            **self._worker_input,
            "card": worker.gpu and worker.gpu.id,
            "bookable_bytes": worker.gpu and worker.gpu.bookable_bytes(on_its_card),
            "neighbours": on_its_host * self._config.option.runs,
            "had_card": slot.had_card,
            "hung_at_first": sorted(self._hung_at_first),
        }

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        slot = self._slot(node)
        slot.had_card = bool(slot.status.stack and slot.status.stack["device"])

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            # Ctrl-C in one worker alone is reported twice: as finished, then as an error.
            if node.workeroutput["exitstatus"] != pytest.ExitCode.INTERRUPTED:
                self._slot(node).node = None
        elif not (status := self._slot(node).status).worked and not status.fault:
            heading, _ = self._slot(node).read_last_words()
            status.fault = heading or str(error).strip().splitlines()[-1]

    def pytest_handlecrashitem(self, report: Any) -> None:
        slot = self._slot(report.node)
        status, (heading, frames) = slot.status, slot.read_last_words()
        # With no last words, only the time tells a hang from a crash.
        hung = heading.startswith("Timeout") if heading else status.fraction_of_limit_used() > 0.9
        if hung and status.limit:
            seconds = status.limits[status.limit]
            what = f"It hung: it was still running after {status.limit}={seconds:g} seconds."
            if status.limit == BUILD_TIMEOUT and status.operation:
                self._hung_at_first.add(status.operation)
        else:
            cause = heading.removeprefix("Fatal Python error: ") or "it exited or was killed"
            what = f"Its worker crashed: {cause}. {status.suspected or ''}".rstrip()
        example = msgspec.json.decode(status.example, type=Example) if status.example else None
        extra, gpu = [example.option] if example else [], slot.worker.gpu
        variables = (status.stack or {}).get("switches", {}) | (gpu.variables if gpu else {})
        rerun = self._rerun_command(report.nodeid, *extra, variables=variables)
        report.longrepr = bounded("\n".join([report.nodeid, what, *frames, f"Rerun: {rerun}"]))
        case = Case(id=report.nodeid, outcome=Outcome.CRASHED, failure=FailureKind.CRASH)
        case.operation, case.example = status.operation, example
        case.reason, case.rerun = report.longrepr, rerun
        report.infercts = as_line(Finished(case))

    def _replace(self, slot: Slot, clone: Callable[[Any], Any]) -> None:
        node, fault, slot.node = slot.node, slot.status.fault, None
        slot.failed_starts = 0 if slot.status.worked else slot.failed_starts + 1
        if self._session.shouldstop or not self._scheduler.has_work_for(slot):
            return
        if slot.failed_starts < _STARTS_TRIED:
            self._replacing = slot
            try:
                clone(node)
                return
            except (OSError, EOFError, execnet.HostNotFound, execnet.RemoteError) as problem:
                slot.node, fault = None, f"its host cannot be reached ({type(problem).__name__})"
        left = {other.worker.place for other in self._slots if other.node}
        if slot.worker.place not in left:
            early = "" if left else "the run ended early, since "
            self._complain(f"{early}no worker can start on {slot.worker.place}: {fault}")
        self._scheduler.schedule()

    def _abandon_the_unresponsive(self) -> None:
        """A process that is stopped, or stuck in a driver, cannot even end itself."""
        least, most = _GRACE_SECONDS
        while not self._over.wait(0.5):
            for slot in self._slots:
                node, seconds = slot.node, slot.status.seconds
                if node is None or node._down or not seconds:
                    continue
                grace = min(max(seconds / 10, least), most)
                if slot.status.fraction_of_limit_used() > 1 + grace / seconds:
                    node._down = True
                    _kill(node)
                    node.notify_inproc("errordown", node=node, error="it does not answer")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._over.set()
        for slot in self._slots:
            if slot.node is not None:  # the run was cut short, and xdist would wait for it
                slot.node._down = True
                _kill(slot.node)

    def pytest_unconfigure(self) -> None:
        self._scratch.cleanup()


def _kill(node: Any) -> None:
    with suppress(OSError):
        node.gateway._io.kill()
