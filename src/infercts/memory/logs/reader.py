"""Turns a log of llama.cpp, ollama or ik_llama.cpp into its loads."""

import re
from pathlib import Path

from infercts.errors import InputError
from infercts.memory.logs import commands, exit_lines, failure_lines, load_lines
from infercts.memory.logs.commands import Command, shared_flags
from infercts.memory.logs.lines import LogLines
from infercts.memory.logs.processes import Process, Processes, Source, source_of
from infercts.memory.logs.records import FORMAT, Fixture, Load, Provenance

MAX_LOADS = 1000
_MAX_BEGUN = 16 * MAX_LOADS  # --fit tries a model many times before each load
_MAX_LISTING = 1000  # lines
_IDLE = "all slots are idle"
_OLLAMA = re.compile(r"level=\w+ source=\w+\.go")
_SPAWN = re.compile(r"(\w+: )spawning server instance with name=(.+) on port (\d+)")
# What users and models say to each other may quote any error.
_CHAT = re.compile(r'(?:request|response|to_send|[Pp]arsed message|chat message):.{0,8}[{\["]')
_KEYWORDS = sorted(
    {*commands.KEYWORDS, "spawning server", "source=", _IDLE}
    | load_lines.RULES.keywords
    | failure_lines.RULES.keywords
    | failure_lines.TROUBLE.keywords
    | exit_lines.RULES.keywords
)


def read_log(path: Path) -> Fixture:
    """Raises InputError if the log has no buffer line."""
    provenance, loads = read_loads(path)
    if not (loads := [load for load in loads if load.buffers]):
        raise InputError(
            f"{path}: it has no llama.cpp buffer lines. Recent builds print them only at a higher "
            "verbosity: rerun llama-server with -lv 4. Models on ollama's own engine print none"
        )
    return Fixture(FORMAT, provenance, loads)


def read_loads(path: Path) -> tuple[Provenance, list[Load]]:
    """Also those with no buffer line, such as a failure at the default verbosity."""
    reader, lines = _Reader(), LogLines(path, _KEYWORDS)
    too_many = InputError(f"{path}: over {MAX_LOADS} loads, or buffers in one load, is the limit")
    for line in lines:
        reader.read(line)
        lines.wants_next = reader.wants_next
        if len(reader.processes.loadings) > _MAX_BEGUN or reader.is_oversized:
            raise too_many
    if len(loads := reader.processes.loads()) > MAX_LOADS:
        raise too_many
    return Provenance(log=path.name, sha256=lines.digest.hexdigest()), loads


class _Listing:
    """The flags that a router lists, one on each line, as it starts a child."""

    def __init__(self, router: Source, child: Process, prefix: str) -> None:
        self.router, self.child, self._prefix = router, child, f" {prefix}"
        self._words: list[str] = []
        self.lines_left = _MAX_LISTING

    def takes(self, source: Source, line: str) -> bool:
        self.lines_left -= 1
        _, is_listed, word = line.partition(self._prefix)
        if not is_listed or source != self.router or word.startswith("spawning server"):
            return False
        self._words.append(word)
        self.child.now.load.args = shared_flags(self._words, self.child.peers)
        return True


class _Reader:
    def __init__(self) -> None:
        self.processes = Processes()
        self.is_oversized = False
        self._command: tuple[Command, Source] | None = None
        self._listing: _Listing | None = None

    @property
    def wants_next(self) -> bool:
        return bool(self._command or self._listing)

    def read(self, line: str) -> None:
        processes, source = self.processes, source_of(line)
        if self._continues(source, line) or _CHAT.search(line):
            return
        if line.endswith(_IDLE):  # the commonest line of all, which so skips the tables
            processes.of(source).now.serve()
            return
        if "source=" in line and _OLLAMA.search(line):
            processes.of(source).now.load.program = "ollama"
        if "RPC" in line and not Command.starting_in(line):
            line = processes.of(source).peers.as_devices(line)
        if spawned := "spawning" in line and _SPAWN.search(line):
            self._spawn(source, *spawned.groups())
        elif load_lines.RULES.apply(line, lambda: processes.of(source)):
            self.is_oversized = processes.of(source).now.is_oversized
        elif not (
            failure_lines.RULES.apply(line, lambda: processes.of(source))
            or exit_lines.RULES.apply(line, lambda: processes)
        ):
            self._read_other(source, line)

    def _read_other(self, source: Source, line: str) -> None:
        if command := Command.starting_in(line):
            self._take_command(command, source)
        elif process := self.processes.by_source.get(source):
            failure_lines.TROUBLE.apply(line, lambda: process)

    def _continues(self, source: Source, line: str) -> bool:
        """Whether the line belongs to a command or a listing that an earlier line began."""
        if self._command:
            self._command[0].add(line)
            self._take_command(*self._command)
            return True
        if listing := self._listing:
            if listing.lines_left and self.processes.by_source.get(source) is not listing.child:
                return listing.takes(source, line)
            self._listing = None
        return False

    def _take_command(self, command: Command, source: Source) -> None:
        self._command = (command, source) if command.continues else None
        if not command.continues:
            process = self.processes.of(source)
            if (flags := command.flags(process.peers)) is not None:
                process.end_earlier_load()
                process.now.load.args = flags

    def _spawn(self, router: Source, prefix: str, name: str, port: str) -> None:
        self.processes.by_source.pop((router[0], port), None)  # a port may be used again
        child = self.processes.children[name] = self.processes.of((router[0], port))
        self._listing = _Listing(router, child, prefix)
