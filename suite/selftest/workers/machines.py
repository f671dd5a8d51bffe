"""Test doubles for whole machines: torch reports their cards, and tensors stay on the CPU.

As a pytest plugin, it stands in for the machine that the variable INFERCTS_DOUBLE names.
"""

import os
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from infercts.harness.cases import interpreter, machine, resources
from infercts.harness.workers import placement

VARIABLE = "INFERCTS_DOUBLE"
GIB = 2**30
_ROCR, _HIP, _CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))


@dataclass(frozen=True)
class Double:
    target: str
    name: str
    capability: tuple[int, int]
    units: int
    memory_gib: float
    gfx: str | None = None
    cards: int = 1
    partitions: int = 1  # of one card, which share its UUID
    managed_count: int | None = None  # by amdsmi or NVML, where that is wrong
    is_integrated: bool = False
    torch_version: str = "2.12.0"
    runtime: str = "13.0"
    cores: int = 256
    host_gib: float = 2000  # available

    def visible(self):
        """The cards' numbers. HIP counts among those that ROCR leaves."""
        numbers = list(range(self.cards))
        own = _HIP if self.gfx and _HIP in os.environ else _CUDA
        for variable in [_ROCR] * bool(self.gfx) + [own]:
            if variable in os.environ:
                numbers = [numbers[int(word)] for word in os.environ[variable].split(",") if word]
        return numbers

    def properties(self, device=0):
        number = self.visible()[int(device or 0)]
        fields = SimpleNamespace(
            name=self.name,
            major=self.capability[0],
            minor=self.capability[1],
            multi_processor_count=self.units,
            total_memory=int(self.memory_gib * GIB),
            warp_size=64 if self.gfx else 32,
            uuid=f"double-{number // self.partitions}",
            is_integrated=int(self.is_integrated),
        )
        if not self.gfx:
            fields.shared_memory_per_block, fields.shared_memory_per_block_optin = 49152, 101376
            return fields
        fields.gcnArchName = f"{self.gfx}:sramecc+:xnack-"
        if not self.torch_version.startswith(("2.8", "2.9")):
            fields.shared_memory_per_block = 163840 if self.gfx == "gfx950" else 65536
        return fields

    def install(self, monkeypatch):
        has_started = []

        def start(function):
            return lambda *arguments: has_started.append(True) or function(*arguments)

        def count():
            is_right = has_started or self.managed_count is None
            return len(self.visible()) if is_right else self.managed_count

        # An integrated GPU's is the host's MemFree, which a full page cache hides.
        free = GIB if self.is_integrated else int((self.memory_gib - 0.6) * GIB)
        for name, function in {
            "is_available": lambda: bool(self.visible()),
            "device_count": count,
            "init": start(lambda: None),
            "get_device_properties": start(self.properties),
            "get_device_capability": start(lambda *_: self.capability),
            "get_device_name": start(lambda *_: self.name),
            "mem_get_info": start(lambda *_: (free, int(self.memory_gib * GIB))),
            "current_device": lambda: 0,
            "synchronize": lambda *_: None,
            "memory_allocated": lambda: 0,
            "empty_cache": lambda: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(self.torch_version))
        monkeypatch.setattr(torch.version, "hip", self.runtime if self.gfx else None)
        monkeypatch.setattr(torch.version, "cuda", None if self.gfx else self.runtime)
        monkeypatch.setattr(machine.Machine, "device", torch.device("cpu"))
        for module in resources, placement:
            monkeypatch.setattr(module, "available_memory", lambda: int(self.host_gib * GIB))
        monkeypatch.setattr(placement, "cores", lambda: self.cores)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)


_MI355X = Double("cdna4", "AMD Radeon Graphics", (9, 5), 256, 288, "gfx950", 8, runtime="10.0")
_ROCM_7 = {"torch_version": "2.9.1", "runtime": "7.2.3"}
MACHINES = {
    "mi355x": _MI355X,
    "mi355x-rocm-7": replace(_MI355X, name="", managed_count=0, **_ROCM_7),
    "mi355x-cpx": replace(
        _MI355X, units=32, memory_gib=36, cards=64, partitions=8, managed_count=8
    ),
    "mi300x": Double("cdna3", "AMD Instinct MI300X", (9, 4), 304, 192, "gfx942", **_ROCM_7),
    "rtx5080": Double("sm120", "NVIDIA GeForce RTX 5080", (12, 0), 84, 15.5, cores=16, host_gib=60),
    "gb10": Double(
        "sm121", "NVIDIA GB10", (12, 1), 48, 119.7, is_integrated=True, cores=20, host_gib=114
    ),
}


def pytest_addoption():
    """As early as a plugin can act, and in every worker too."""
    interpreter.install()
    MACHINES[os.environ[VARIABLE]].install(pytest.MonkeyPatch())
