"""The launches, in a process of their own, which prints each one's record as a line of JSON."""

import re
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from infercts.harness.card_memory.empty_models import write_header
from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.header import SUFFIX, read_stored
from infercts.memory.launch import backend_of
from infercts.memory.logs.compare import beside_estimate, logged_devices, on_logged_devices
from infercts.memory.logs.recording import Recording, record
from infercts.memory.model import Model
from infercts.memory.server import server_flags
from infercts.provenance import KIT
from infercts.results.card_memory import ComparedBuffer, ServerLaunch
from infercts.results.records import Device

SECONDS = 120  # for one launch, since the first may compile kernels
_MODELS = KIT / "fixtures/allocator/cpu"
_SHARED_FLAGS = "-ngl 999 --no-warmup"
_LAUNCHES = {
    "dense": ("llama", "-c 16384"),
    "dense-no-flash": ("llama", "-c 8192 -np 1 -fa off"),
    "windowed-experts": ("gemma4-experts", "-c 32768 -np 2 -ub 1024 -ctk q8_0 -ctv q8_0"),
    "recurrent": ("qwen3next", "-c 16384"),
}
# Shares of the logged size. Backends pad weights in their own ways, and builds' graphs differ.
_TOLERANCES = {"model": 0.01, "compute": 0.10}
_EXACT_MIB = 0.05


def main(server: str, folder: str, card: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    for launch in launches(server, Path(folder), msgspec.json.decode(card, type=Device | None)):
        print(msgspec.json.encode(launch).decode(), flush=True)


def launches(server: str, folder: Path, card: Device | None) -> Iterator[ServerLaunch]:
    """Each leaves its log in `folder`. They stop if the server hangs, or does not use the card."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model_name, own_flags) in _LAUNCHES.items():
            stored = read_stored(_MODELS / f"small-{model_name}{SUFFIX}")
            path = write_header(Path(scratch, stored.file), stored, Model(stored).vocabulary)
            files = Files(Model(read_gguf(path)))
            on_one_card = ["--split-mode", "none"] * bool(card)
            flags = server_flags([*f"{own_flags} {_SHARED_FLAGS}".split(), *on_one_card])
            source = f"infercts qualify, on {card.name if card else 'a machine with no card'}"
            made = record(server, path, files, flags, folder / f"{name}.yaml", SECONDS, source)
            yield (launch := _judged(name, made, files, flags, card))
            if not made.in_time or launch.outcome == "not on this card":
                return


def _judged(
    name: str, made: Recording, files: Files, flags: list[str], card: Device | None
) -> ServerLaunch:
    load = made.load
    if "(available devices: 0)" in made.log:  # how a build with no GPU refuses to use one card
        return ServerLaunch(
            name=name, outcome="not on this card", reason="llama-server sees no GPU"
        )
    if not made.in_time or not load or load.outcome != "loaded" or load.failed:
        return ServerLaunch(name=name, outcome="failed", reason=_failure(made))
    devices = [device for device in logged_devices(load) if _is_card(device, made.log, card)]
    if not devices:
        others = ", ".join(logged_devices(load)) or "the CPU"
        reason = f"llama-server put no buffer on this card, and used {others}"
        reason = reason if card else f"there is no card, and llama-server used {others}"
        return ServerLaunch(name=name, outcome="not on this card", reason=reason, build=load.build)
    found = estimate(files, on_logged_devices(read_flags(flags)[0], load))
    buffers = [
        ComparedBuffer(
            kind=row.kind,
            buffer=row.buffer,
            logged_mib=round(row.logged, 2),
            estimated_mib=round(row.estimated, 2),
            agrees=abs(row.estimated - row.logged)
            <= _EXACT_MIB + _TOLERANCES.get(row.kind, 0) * row.logged,
        )
        for row in beside_estimate(load, found)
        if row.buffer in devices
    ]
    agrees = all(buffer.agrees for buffer in buffers)
    return ServerLaunch(
        name=name, outcome="agrees" if agrees else "differs", build=load.build, buffers=buffers
    )


def _failure(made: Recording) -> str:
    if not made.in_time:
        return f"llama-server was still loading after {SECONDS} s"
    if made.load and made.load.failed:
        return f"llama-server ran out of memory on {made.load.failed.buffer}"
    said = made.log.splitlines()[1:] or ["it printed nothing"]
    cause = next((line for line in said if re.search(r" E |error|ASSERT", line)), said[-1])
    return f"llama-server gave no complete load ({cause.strip()[:200]})"


def _is_card(device: str, log: str, card: Device | None) -> bool:
    """By its place on the bus if both give one. Else the card's own runtime sees it first."""
    if not card:
        return False
    used = re.search(rf"using device {re.escape(device)} (.*)", log)
    described = used[1].lower() if used else ""
    if card.pci and (bus := re.search(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\b", described)):
        return bus[0].lstrip("0") == card.pci.lower().lstrip("0")
    own = "ROCm" if card.arch.startswith("gfx") else "CUDA"
    return device == f"{own}0" if backend_of(device) == own else card.name.lower() in described
