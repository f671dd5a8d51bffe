"""The card to plan for: one from a table, or this machine's."""

import os
import re
from pathlib import Path

from msgspec import Struct

from infercts.errors import InputError, unknown
from infercts.memory.units import GIB, MIB

_SHARED_USABLE = 0.8  # of unified memory; the system needs the rest


class Card(Struct, frozen=True):
    name: str
    usable: float  # bytes
    device: str = "CUDA0"
    unified: bool = False


# The H100's figure was measured. The others are the nominal size, less a driver's reserve.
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
        Card("rtx5070", 11.5 * GIB),
        Card("rtx4090", 23.4 * GIB),
        Card("rtx3090", 23.4 * GIB),
        Card("rtx3060", 11.5 * GIB),
        Card("dgx-spark", 121.7 * GIB * _SHARED_USABLE, unified=True),
        Card("mi300x", 191 * GIB, "ROCm0"),
        Card("mi355x", 287 * GIB, "ROCm0"),
        Card("rx7900xtx", 23.4 * GIB, "ROCm0"),
    )
}


def card_named(name: str) -> Card:
    def plain(text: str) -> str:
        return re.sub("[^a-z0-9]|nvidia|geforce|amd|dgx", "", text.lower()).replace("gb10", "spark")

    for card in CARDS.values():
        if plain(card.name) == plain(name):
            return card
    raise InputError(unknown("card", name, CARDS))


def detected_card() -> Card | None:
    """The first visible GPU, with the memory that is free on it now."""
    return _nvidia_card() or _amd_card()


def available_ram() -> float | None:
    return _meminfo("MemAvailable")


def _meminfo(key: str) -> float | None:
    try:
        found = re.search(rf"{key}: +(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None


def _nvidia_card() -> Card | None:
    import subprocess  # only here, since it is slow to import

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = [
        "nvidia-smi",
        f"--id={first}",
        "--query-gpu=name,memory.free",
        "--format=csv,noheader,nounits",
    ]
    try:
        answer = subprocess.run(
            query, capture_output=True, text=True, timeout=10, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, free = answer.partition("\n")[0].rpartition(", ")
    if free.isdecimal():
        return Card(name, int(free) * MIB)
    total, available = _meminfo("MemTotal"), available_ram()
    if name and "N/A" in free and total and available:  # it has no memory of its own
        return Card(name, min(total * _SHARED_USABLE, available), unified=True)
    return None


def _amd_card(drm: Path = Path("/sys/class/drm")) -> Card | None:
    """The largest, since a CPU's built-in graphics are listed too."""
    free = []
    for total in drm.glob("card*/device/mem_info_vram_total"):
        try:
            used = total.with_name("mem_info_vram_used").read_text()
            free.append(int(total.read_text()) - int(used))
        except (OSError, ValueError):
            continue
    return Card("AMD GPU", max(free), "ROCm0") if free else None
