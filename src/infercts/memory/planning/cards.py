"""The cards to plan for: from a table, or this machine's."""

import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError, unknown
from infercts.memory.launch import backend_of
from infercts.memory.units import GIB, MIB

_SHARED_USABLE = 0.8  # of unified memory; the system needs the rest
_TAKEN_AT_START = 527 * MIB  # by the CUDA context, when llama-server asks what is free on an H100
# The PCI ids of AMD's integrated GPUs, from Raven Ridge to Strix Halo, and of the MI300A.
_INTEGRATED_AMD = """
    1114 13c0 13fe 1435 1506 150e 1586 15bf 15c8 15d8 15dd 15e7 1636 1638 163f 164c 164d 164e 1681
    1900 1901 1902 74a0
"""
_USUAL_CARVE_OUT = 2 * GIB


class Card(Struct, frozen=True):
    name: str
    usable: float  # bytes
    device: str = "CUDA0"
    unified: bool = False  # it shares one pool with the host
    reported: float | None = None  # what the driver calls free, where that is more than is usable
    variable: str = ""  # that the server needs in order to give the card this number

    @property
    def backend(self) -> str:
        return backend_of(self.device)

    @property
    def free_to_server(self) -> float:
        """What llama-server finds free, and bases --fit on."""
        taken = _TAKEN_AT_START if self.backend in ("CUDA", "ROCm") else 0
        return self.reported or max(self.usable - taken, 0)


# The H100's figure was measured. The others are the nominal size, less a driver's reserve.
# The two pools' reported figures are from their owners' public logs.
CARDS = {
    card.name: card
    for card in (
        Card("h100", 81079 * MIB),
        Card("h200", 139 * GIB),
        Card("a100-80g", 79 * GIB),
        Card("l40s", 44 * GIB),
        Card("rtx-pro-6000", 94.5 * GIB),
        Card("rtx5090", 31.2 * GIB),
        Card("rtx5080", 15.4 * GIB),
        Card("rtx5070ti", 15.4 * GIB),
        Card("rtx5070", 11.5 * GIB),
        Card("rtx5060ti-16g", 15.4 * GIB),
        Card("rtx4090", 23.4 * GIB),
        Card("rtx4080", 15.4 * GIB),
        Card("rtx4060ti-16g", 15.4 * GIB),
        Card("rtx3090", 23.4 * GIB),
        Card("rtx3060", 11.5 * GIB),
        Card("dgx-spark", 121.7 * GIB * _SHARED_USABLE, unified=True, reported=117596 * MIB),
        Card("mi300x", 191 * GIB, "ROCm0"),
        Card("mi355x", 287 * GIB, "ROCm0"),
        Card("rx9070xt", 15.4 * GIB, "ROCm0"),
        Card("rx7900xtx", 23.4 * GIB, "ROCm0"),
        Card("strix-halo", 100 * GIB, "ROCm0", unified=True, reported=114283 * MIB),
    )
}
CARD_NAMES = (*CARDS, "apple-64g (or another size)")


def card_named(name: str) -> Card:
    def plain(text: str) -> str:
        brief = re.sub("[^a-z0-9]|nvidia|geforce|amd|radeon|dgx", "", text.lower())
        return re.sub("gb$", "g", brief.replace("gb10", "spark"))

    if found := re.fullmatch(r"apple(\d{1,4})g?", plain(name)):
        return _apple_card(int(found[1]) * GIB)
    for card in CARDS.values():
        if plain(card.name) == plain(name):
            return card
    raise InputError(unknown("card", name, CARD_NAMES))


def numbered(cards: Iterable[Card]) -> list[Card]:
    """With llama-server's names for them: each backend counts its own from 0."""
    seen, named = Counter[str](), []
    for card in cards:
        named.append(replace(card, device=f"{card.backend}{seen[card.backend]}"))
        seen[card.backend] += 1
    return named


def detected_cards() -> list[Card]:
    """The visible GPUs, with the memory that is free on them now."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return [_apple_card(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))]
    return numbered(_nvidia_cards() or _amd_cards())


def available_ram() -> float | None:
    return _meminfo("MemAvailable")


def _meminfo(key: str) -> float | None:
    try:
        found = re.search(rf"{key}: +(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None


def _shared_ram() -> float:
    return min((_meminfo("MemTotal") or 0) * _SHARED_USABLE, available_ram() or 0)


def _apple_card(ram: int) -> Card:
    """The least that any release of macOS lets the GPU have by default."""
    return Card(f"apple-{ram // GIB}g", ram * (3 / 4 if ram > 32 * GIB else 2 / 3), "MTL0", True)


def _visible(*variables: str) -> list[str] | None:
    listed = next((os.environ[name] for name in variables if name in os.environ), None)
    return None if listed is None else re.findall(r"[^,\s]+", listed)


def _nvidia_cards() -> list[Card]:
    import subprocess  # only here, since it is slow to import

    query = ["nvidia-smi", "--query-gpu=name,memory.free,uuid", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[*line.split(", "), "", ""] for line in answer.stdout.splitlines()]
    # CUDA counts from the fastest card, where nvidia-smi counts by slot.
    variable = "CUDA_DEVICE_ORDER=PCI_BUS_ID" * (len({row[0] for row in rows}) > 1)
    if (visible := _visible("CUDA_VISIBLE_DEVICES")) is not None:
        rows = [
            row
            for wanted in visible
            for index, row in enumerate(rows)
            if wanted == str(index) or row[2].startswith(wanted)
        ]
    cards = []
    for name, free, *_ in rows:
        if free.isdecimal():
            cards.append(Card(name, int(free) * MIB, variable=variable))
        elif "N/A" in free and _shared_ram():  # it has no memory of its own
            cards.append(Card(name, _shared_ram(), unified=True, reported=available_ram()))
    return cards


def _amd_cards(drm: Path = Path("/sys/class/drm")) -> list[Card]:
    visible = _visible("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    numbers = count() if visible is None else (int(n) for n in visible if n.isdecimal())
    return list(filter(None, takewhile(bool, (_amd_card(drm, number) for number in numbers))))


def _amd_card(drm: Path, number: int = 0) -> Card | None:
    """Counted in PCI order. As in llama.cpp, integrated GPUs count only if there is no other."""
    folders = {path.parent.resolve() for path in drm.glob("card*/device/mem_info_vram_total")}
    cards = list(filter(None, map(_described_by, sorted(folders))))
    cards = [card for card in cards if not card.unified] or cards
    return cards[number] if number < len(cards) else None


def _described_by(folder: Path) -> Card | None:
    def figure(name: str) -> int:
        path = folder / name
        return int(path.read_text(), 0) if path.exists() else 0

    try:
        own, pci_id = figure("mem_info_vram_total"), f"{figure('device'):04x}"
        free = own - figure("mem_info_vram_used")
        borrowed = figure("mem_info_gtt_total") - figure("mem_info_gtt_used")
    except (OSError, ValueError):
        return None
    # Discrete cards can borrow RAM too, but only they have memory chips with a vendor.
    is_carved_out = own <= _USUAL_CARVE_OUT and not (folder / "mem_info_vram_vendor").exists()
    if is_carved_out or pci_id in _INTEGRATED_AMD.split():
        pool = free + min(borrowed, _shared_ram())
        return Card("AMD integrated GPU", pool, "ROCm0", unified=True, reported=free + borrowed)
    return Card("AMD GPU", free, "ROCm0")
