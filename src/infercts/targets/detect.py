"""Which GPU this process has, and which target that is."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from infercts.targets import FOLDER_VARIABLE, PORTABLE, Target, all_targets, as_yaml, card_model

_DRIVER_NODES = {"/dev/nvidiactl": "NVIDIA", "/dev/kfd": "AMD"}
_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
VISIBILITY_VARIABLES = "ROCR_VISIBLE_DEVICES", _HIP, _CUDA
_LEAST_AMD_SHARED_BYTES = 65536
_REPORTED = "description", "warp_size", "shared_memory_bytes", "compute_units"


class Card(msgspec.Struct, frozen=True):
    # Its limits as it reports them, under the name of the target that it matches or PORTABLE.
    target: Target
    memory_bytes: int
    id: str | None = None
    pci: str | None = None
    is_integrated: bool = False  # it shares one pool of memory with the host

    @property
    def model(self) -> str:
        own = self.target
        return card_model(own.description, own.arch, own.compute_units, self.memory_bytes)


def detect_card() -> Card | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return describe_card(torch.cuda.get_device_properties(0), rocm=bool(torch.version.hip))


def count_cards() -> tuple[list[dict[str, str]], str | None]:
    """For each visible card, the variables with which a new process sees that card alone.

    And a warning, if the management library counts other cards than the runtime does.
    """
    import torch

    if not torch.cuda.is_available():
        return [], None
    rocm, managed = bool(torch.version.hip), torch.cuda.device_count()
    # Until the runtime has started, torch counts with amdsmi or NVML.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    count = torch.cuda.device_count()
    doubt = f"the runtime sees {count} cards, and {'amdsmi' if rocm else 'NVML'} counts {managed}"
    return bindings_of(count, os.environ, rocm=rocm), None if managed == count else doubt


def bindings_of(count: int, environment: Mapping[str, str], *, rocm: bool) -> list[dict[str, str]]:
    if count == 1:
        return [{}]
    # HIP numbers the cards that ROCR_VISIBLE_DEVICES leaves, and reads CUDA's variable if it has
    # none of its own.
    names = [_HIP, *[_CUDA] * (_CUDA in environment)] if rocm else [_CUDA]
    listed = next((environment[name] for name in names if environment.get(name)), None)
    entries = listed.split(",")[:count] if listed else map(str, range(count))
    return [dict.fromkeys(names, entry.strip()) for entry in entries]


def describe_card(properties: Any, *, rocm: bool) -> Card:
    fp8: Literal["e4m3fn", "e4m3fnuz"] | None = None
    # ROCm first: its cards report a CUDA capability too, and RDNA4's is 12.0.
    if rocm:
        arch = properties.gcnArchName.partition(":")[0]
        shared = getattr(properties, "shared_memory_per_block", None) or _shared_memory_of(arch)
        if arch.startswith("gfx94"):
            fp8 = "e4m3fnuz"
        elif arch.startswith(("gfx95", "gfx12")):
            fp8 = "e4m3fn"
    else:
        arch = f"sm_{properties.major}{properties.minor}"
        shared = properties.shared_memory_per_block_optin
        if (properties.major, properties.minor) >= (8, 9):
            fp8 = "e4m3fn"
    # An exact match only: a higher capability is not a superset of a lower one.
    known = next((target for target in all_targets().values() if target.arch == arch), None)
    target = Target(
        name=PORTABLE,
        description=properties.name.strip() or f"Unnamed {arch}",
        arch=arch,
        warp_size=properties.warp_size,
        shared_memory_bytes=shared,
        compute_units=properties.multi_processor_count,
        fp8=fp8,
    )
    if known:
        reported = {field: getattr(target, field) for field in _REPORTED}
        target = msgspec.structs.replace(known, **reported)
    uuid, pci = getattr(properties, "uuid", None), None
    if hasattr(properties, "pci_bus_id"):
        pci = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}"
        pci += f":{properties.pci_device_id:02x}"
    is_integrated = bool(getattr(properties, "is_integrated", False))
    return Card(target, properties.total_memory, uuid and str(uuid), pci, is_integrated)


def _shared_memory_of(arch: str) -> int:
    """ROCm's torch reports it only from 2.10. Triton knows it, and so may the target's file."""
    try:
        from triton.runtime import driver

        return int(driver.active.utils.get_device_properties(0)["max_shared_mem"])
    except Exception:  # it is absent, or cannot build its helper
        known = (it.shared_memory_bytes for it in all_targets().values() if it.arch == arch)
        return next(known, _LEAST_AMD_SHARED_BYTES)


def how_to_add(card: Card) -> str:
    name = card.target.arch.replace("_", "")
    return (
        f"{card.target.description} ({card.target.arch}) matches no target, so it cannot be "
        f"qualified yet. To add one, save this as {name}.yaml in a folder, and set "
        f"{FOLDER_VARIABLE} to that folder:\n\n{as_yaml(card.target)}"
    )


def installed_driver() -> str | None:
    """The vendor whose GPU driver this machine has, whether or not torch can use it."""
    return next((vendor for node, vendor in _DRIVER_NODES.items() if Path(node).exists()), None)


def driver_version(card: Card) -> str:
    try:
        if card.target.is_amd:
            return Path("/sys/module/amdgpu/version").read_text().strip()
        nvml, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
        return version.value.decode() or "unknown"
    except OSError:
        return "unknown"
