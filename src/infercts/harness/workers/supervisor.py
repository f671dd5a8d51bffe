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

from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT
from infercts.harness.session.run import Run
from infercts.harness.workers.fleet import WRITE_NOTHING, Post, arguments_for, send_no_files
from infercts.harness.workers.scheduling import Scheduler
from infercts.harness.workers.slots import Doing, Slot
from infercts.results.records import Example

_STARTS_TRIED = 2  # one may fail only because other workers fill the card
_LEAST_START_SECONDS = 120
_GRACE_SECONDS = 3, 30  # the least and the most, for a worker to end itself after a hang


class Supervisor:
    def __init__(self, run: Run, posts: list[Post], complain: Callable[[str], None]) -> None:
        self._run, self._config, self._complain = run, run.config, complain
        self._slots: list[Slot] = []
        self._posts = posts
        each = self._config.option.dist == "each"
        self._scheduler = Scheduler(self._slots, lambda s: s.post.place if each else "", complain)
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

    def _starting(self) -> Post:
        """xdist starts workers one at a time, in their order."""
        return self._replacing.post if self._replacing else self._posts[len(self._slots)]

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if self._starting().host:
            gateway.remote_exec(WRITE_NOTHING).waitclose()

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        for spec, post in zip(specs, self._posts, strict=True):
            spec.env.update(post.gpu.variables if post.gpu else {})
            spec.chdir = execnet.XSpec(post.spec).chdir  # xdist would make a folder on each host
        send_no_files(
            self._session.nodemanager, lambda: arguments_for(self._config, self._starting().kit)
        )

    def pytest_configure_node(self, node: Any) -> None:
        post, slot = self._starting(), self._replacing
        # Importing a backend may build it, but only the first time.
        limit = CASE_TIMEOUT if slot else BUILD_TIMEOUT
        doing = Doing(limit, max(self._run.watchdog.limits[limit], _LEAST_START_SECONDS))
        if slot is None:
            last_words = None if post.host else Path(self._scratch.name, node.gateway.id)
            slot = Slot(post, doing, last_words)
            slot.had_card = post.spec == "popen" and self._run.machine.card is not None
            self._slots.append(slot)
        slot.node, slot.doing, node.slot = node, doing, slot
        if slot.last_words:
            slot.last_words.write_text("")
        channel = node.gateway.newchannel()
        channel.setcallback(doing.hear)
        node.workerinput["infercts"] = {
            "channel": channel,
            "last_words": slot.last_words and str(slot.last_words),
            **self._run.orders(),
            "card": post.gpu and post.gpu.id,
            "neighbours": sum(other.host == post.host for other in self._posts),
            "had_card": slot.had_card,
            "hung_at_first": sorted(self._hung_at_first),
        }

    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        slot = self._slot(node)
        slot.had_card = bool(slot.doing.stack and slot.doing.stack["device"])

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            # Ctrl-C in one worker alone is reported twice: as finished, then as an error.
            if node.workeroutput["exitstatus"] != pytest.ExitCode.INTERRUPTED:
                self._slot(node).node = None
        elif not (doing := self._slot(node).doing).worked and not doing.fault:
            heading, _ = self._slot(node).read_last_words()
            doing.fault = heading or str(error).strip().splitlines()[-1]

    def pytest_handlecrashitem(self, report: Any) -> None:
        slot = self._slot(report.node)
        doing, (heading, frames) = slot.doing, slot.read_last_words()
        # With no last words, only the time tells a hang from a crash.
        hung = heading.startswith("Timeout") if heading else doing.share_of_limit_used() > 0.9
        if hung and doing.limit:
            seconds = doing.limits[doing.limit]
            what = f"It hung: it was still running after {doing.limit}={seconds:g} seconds."
            if doing.limit == BUILD_TIMEOUT and doing.operation:
                self._hung_at_first.add(doing.operation)
        else:
            cause = heading.removeprefix("Fatal Python error: ") or "it exited or was killed"
            what = f"Its worker crashed: {cause}."
        example = msgspec.json.decode(doing.example, type=Example) if doing.example else None
        extra, gpu = [example.option] if example else [], slot.post.gpu
        rerun = self._run.rerun_command(report.nodeid, *extra, bound=gpu.variables if gpu else None)
        report.longrepr = "\n".join([report.nodeid, what, *frames, f"Rerun: {rerun}"])
        report.infercts = {"crashed": True, "operation": doing.operation, "rerun": rerun}
        report.infercts["example"] = msgspec.to_builtins(example)

    def _replace(self, slot: Slot, clone: Callable[[Any], Any]) -> None:
        node, fault, slot.node = slot.node, slot.doing.fault, None
        slot.failed_starts = 0 if slot.doing.worked else slot.failed_starts + 1
        if self._session.shouldstop or not self._scheduler.has_work_for(slot):
            return
        if slot.failed_starts < _STARTS_TRIED:
            self._replacing = slot
            try:
                clone(node)
                return
            except (OSError, EOFError, execnet.HostNotFound, execnet.RemoteError) as problem:
                slot.node, fault = None, f"its host cannot be reached ({type(problem).__name__})"
        left = {other.post.place for other in self._slots if other.node}
        if slot.post.place not in left:
            early = "" if left else "the run ended early, since "
            self._complain(f"{early}no worker can start on {slot.post.place}: {fault}")
        self._scheduler.schedule()

    def _abandon_the_unresponsive(self) -> None:
        """A process that is stopped, or stuck in a driver, cannot even end itself."""
        least, most = _GRACE_SECONDS
        while not self._over.wait(0.5):
            for slot in self._slots:
                node, seconds = slot.node, slot.doing.seconds
                if node is None or node._down or not seconds:
                    continue
                grace = min(max(seconds / 10, least), most)
                if slot.doing.share_of_limit_used() > 1 + grace / seconds:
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
