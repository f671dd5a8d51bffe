"""Launches a real llama-server once, and keeps its log as a fixture."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.estimate import Files
from infercts.memory.logs.fixtures import as_yaml, header_file, write_all, write_new
from infercts.memory.logs.privacy import Peers, anonymous
from infercts.memory.logs.reader import read_loads
from infercts.memory.logs.records import FORMAT, Fixture, Load
from infercts.memory.server import load_once


class Recording(Struct, frozen=True):
    log: str
    load: Load | None  # None if the log has no buffer line, and then there is no fixture
    in_time: bool


def record(
    server: str,
    model: Path,
    files: Files,
    flags: Sequence[str],
    fixture: Path,
    timeout: float,
    source: str = "infercts record",
) -> Recording:
    """Writes the fixture, and beside it the log and the models' headers, or else none of them."""
    log = fixture.with_suffix(".log")
    write_new(log, b"\n")  # to learn before a long load whether there is room
    log.unlink()
    try:
        with tempfile.TemporaryDirectory() as folder:
            raw = Path(folder, log.name)
            in_time = load_once(server, model, flags, raw, timeout)
            text = _shareable(raw.read_text("utf-8", errors="replace"))
            with raw.open("ab") as file:  # fails if a full disk has cut the server's output short
                file.write(bytes(4096))
            raw.write_bytes(text.encode())
            provenance, loads = read_loads(raw)
    except OSError as problem:
        where = tempfile.gettempdir()
        raise InputError(f"cannot write the server's log in {where}: {problem.strerror}") from None
    written = {log: text.encode()}
    if load := loads[-1] if loads and loads[-1].buffers else None:
        provenance.source = source
        written[fixture] = as_yaml(Fixture(FORMAT, provenance, [load])).encode()
        for part in filter(None, (files.model, files.draft)):
            written |= header_file(part.header, fixture.parent)
    write_all(written)
    return Recording(text, load, in_time)


def _shareable(log: str) -> str:
    """The first line is the command, which has no folders, and may have patterns to keep."""
    command, *lines = log.splitlines()
    peers = Peers()
    kept = [peers.as_devices(command), *(anonymous(peers.as_devices(line)) for line in lines)]
    return "".join(f"{line}\n" for line in kept)
