"""What NVML or amdsmi says of a card, where its Python package is installed."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from infercts.results.records import Device
from infercts.targets.detect import Card

Reader = tuple[str, Callable[[], Any]]
# Why NVIDIA's clocks are held down, by bit. Being idle, or at a clock that was set, is no fault.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat, in hardware",
    0x80: "power brake",
}


@cache
def _nvml_card(card_id: str | None) -> tuple[Any, Any]:
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    return nvml, nvml.nvmlDeviceGetHandleByUUID(f"GPU-{str(card_id).removeprefix('GPU-')}")


@cache
def _amdsmi_card(pci: str | None) -> tuple[Any, Any]:
    smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    return smi, smi.amdsmi_get_processor_handle_from_bdf(f"{pci}.0")


def _nvml_readers(device: Device) -> Iterator[Reader]:
    nvml, card = _nvml_card(device.id)

    def ask(name: str, *arguments: Any) -> Any:
        return getattr(nvml, f"nvmlDeviceGet{name}")(card, *arguments)

    def held_down(policy: int) -> int:
        return int(ask("ViolationStatus", policy).violationTime // 10**6)

    yield "corrected memory errors", partial(ask, "TotalEccErrors", 0, 0)  # since the driver began
    yield "uncorrected memory errors", partial(ask, "TotalEccErrors", 1, 0)
    yield "remapped memory rows", lambda: sum(ask("RemappedRows")[:2])
    yield "PCIe replays", partial(ask, "PcieReplayCounter")
    yield "milliseconds throttled by power", partial(held_down, 0)
    yield "milliseconds throttled by heat", partial(held_down, 1)
    yield (
        "throttling",
        lambda: (
            ", ".join(
                why for bit, why in _THROTTLES.items() if bit & ask("CurrentClocksThrottleReasons")
            )
            or "none"
        ),
    )


def _amdsmi_readers(device: Device) -> Iterator[Reader]:
    smi, card = _amdsmi_card(device.pci)

    def metric(name: str) -> Any:
        return smi.amdsmi_get_gpu_metrics_info(card)[name]

    def errors(kind: str) -> Any:
        return smi.amdsmi_get_gpu_total_ecc_count(card)[kind]

    yield "corrected memory errors", partial(errors, "correctable_count")
    yield "uncorrected memory errors", partial(errors, "uncorrectable_count")
    yield "PCIe replays", partial(metric, "pcie_replay_count_acc")
    yield "samples throttled by power", partial(metric, "ppt_residency_acc")
    yield "samples throttled by heat", partial(metric, "socket_thm_residency_acc")
    yield "throttling", lambda: {0: "none", 1: "some"}[metric("throttle_status")]


def readings(device: Device) -> dict[str, int | str]:
    """Each card, driver and container offers some, and refuses others with errors of its own."""
    found: dict[str, int | str] = {}
    readers = _amdsmi_readers if device.arch.startswith("gfx") else _nvml_readers
    with suppress(Exception):
        for name, read in readers(device):
            with suppress(Exception):
                if isinstance(value := read(), int | str) and value != "N/A":
                    found[name] = value
    return found


def process_bytes(card: Card) -> int | None:
    """What this process holds of the card. In most containers the driver knows it by another id."""
    with suppress(Exception):
        if card.target.is_amd:
            smi, handle = _amdsmi_card(card.pci)
            listed = smi.amdsmi_get_gpu_process_list(handle)
            (own,) = (it["memory_usage"]["vram_mem"] for it in listed if it["pid"] == os.getpid())
        else:
            nvml, handle = _nvml_card(card.id)
            listed = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            (own,) = (it.usedGpuMemory for it in listed if it.pid == os.getpid())
        return int(own)
    return None
