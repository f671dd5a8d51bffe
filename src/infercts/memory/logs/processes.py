"""Tells apart the servers whose lines share one log: a router's children, or several services."""

import re

from infercts.memory.logs.loading import Loading
from infercts.memory.logs.privacy import Peers
from infercts.memory.logs.records import Failure, Load

_SERVICE = re.compile(r"([\w.-]+) \| |\[(pod/[^\]]+)\] |.{0,80}?[\w@.-]\[(\d{1,9})\]: ")
_PORT = re.compile(r"(?:.{0,160}? )??\[ ?(\d{4,5})\] ")

Source = tuple[str, str]  # a service's name or process id, and a router child's port


def source_of(line: str) -> Source:
    service, port = _SERVICE.match(line), _PORT.match(line)
    return next(filter(None, service.groups())) if service else "", port[1] if port else ""


class Process:
    def __init__(self, processes: "Processes", now: Loading) -> None:
        self._processes, self.now = processes, processes.begin(now)
        self.peers = Peers()

    def start_next(self) -> None:
        self.now = self._processes.begin(self.now.successor())

    def end_earlier_load(self) -> None:
        if self.now.has_begun:
            self.start_next()


class Processes:
    def __init__(self) -> None:
        self.loadings: list[Loading] = []  # in the order that they began
        self.by_source: dict[Source, Process] = {}
        self.children: dict[str, Process] = {}  # a router's, by their models' names
        self.unclaimed_kill: Failure | None = None  # until the router says which child died
        self.other_was_killed = False  # the kernel's latest victim was no llama.cpp program
        self._latest: Process | None = None

    def begin(self, loading: Loading) -> Loading:
        self.loadings.append(loading)
        return loading

    def of(self, source: Source) -> Process:
        if source not in self.by_source:
            service, port = source
            parent = self.by_source.get((service, "")) or self.by_source.get(("", ""))
            if parent and not parent.now.has_begun:
                now = parent.now.successor()
                now.load.args = None if port else parent.now.load.args
            else:
                now = Loading()
            self.by_source[source] = Process(self, now)
        self._latest = self.by_source[source]
        return self._latest

    def meant_by(self, service: str | None = None) -> Process:
        """The server that a line from the kernel, a shell or a supervisor is about."""
        self._latest = self.by_source.get((service or "?", "")) or self._latest
        return self._latest or self.of(("", ""))

    def loads(self) -> list[Load]:
        if self.unclaimed_kill:
            running = [child for child in self.children.values() if not child.now.is_stopping]
            (running or [self.meant_by()])[-1].now.end_with(self.unclaimed_kill)
        return [load for loading in self.loadings if (load := loading.finished())]
