"""What a llama-server command line asks for, with the server's defaults."""

from typing import Literal

from msgspec import Struct

from infercts.memory.units import MIB

HOST = -1  # in place of an index into Launch.devices
ALL_LAYERS = 999
AUTO_SLOTS = 4
MAX_DEVICES = 16
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


class Override(Struct, frozen=True):
    """Sends the tensors whose names match to a device."""

    pattern: str
    device: str = "CPU"
    blocks: range | None = None  # only those of these blocks


class Offload(Struct, frozen=True):
    layers: int = ALL_LAYERS
    overrides: tuple[Override, ...] = ()


class Fit(Struct, frozen=True):
    """What `--fit` aims for, and what the other flags leave it free to change."""

    targets: tuple[int, ...] = (1024 * MIB,) * MAX_DEVICES  # bytes to leave free on each device
    least_context: int | None = 4096  # of each stream; None where `-c 0` forbids shrinking
    pinned_by: str | None = None  # the flag that keeps it from moving weights


class Launch(Struct, frozen=True, kw_only=True):
    model_file: str | None = None
    shards: tuple[str, ...] = ()
    repository: str | None = None
    repository_file: str | None = None

    context: int = 0  # 0 is the trained context, for each stream if --fit is on
    batch: int = 2048
    microbatch: int = 512
    slots: int = AUTO_SLOTS
    unified: bool = True  # the slots share one KV cache
    flash_attention: Literal["on", "off", "auto"] = "auto"
    cache_k: str = "f16"
    cache_v: str = "f16"
    full_window: bool = False
    cache_on_device: bool = True
    embeddings: bool = False
    prompt_cache_mib: int = 8192  # negative for no limit
    checkpoints: int = 32  # for each slot

    fit: Fit | None = Fit()
    devices: tuple[str, ...] = ("CUDA0",)
    integrated: bool = False  # a GPU shares the host's memory, which no flag says
    split_mode: str = "layer"
    split: tuple[float, ...] = ()  # each device's share of the layers; equal where empty
    offload: Offload = Offload()
    op_offload: bool = True
    expert_cache_mib: int = 0
    mapped: bool | None = None  # None leaves it to the devices
    pinned: bool = True
    lazy: Literal["on", "off", "auto"] = "auto"

    speculation: tuple[str, ...] = ()
    ngram_depth: int = 0  # the most tokens that any n-gram method in use drafts
    draft_depth: int = 3
    draft_file: str | None = None
    draft_repository: str | None = None
    draft_devices: tuple[str, ...] | None = None
    draft_offload: Offload = Offload()
    draft_microbatch: int = 0
    draft_cache_k: str = "f16"
    draft_cache_v: str = "f16"

    projector_file: str | None = None
    finds_projector: bool = True  # in the model's repository
    projector_on_device: bool = True
    projector_device: str | None = None

    @property
    def mtp(self) -> bool:
        return "draft-mtp" in self.speculation

    @property
    def streams(self) -> int:
        return 1 if self.unified else self.slots

    @property
    def host_buffer(self) -> str:
        """llama.cpp's name for the memory that it shares with the first local device."""
        backend = next((b for b in map(backend_of, self.devices) if b != "RPC"), None)
        return "CPU" if backend in (None, "MTL", "Metal") else f"{backend}_Host"

    def buffer_on(self, device: int, host: str = "CPU") -> str:
        return host if device == HOST else self.devices[device]


def backend_of(device: str) -> str:
    return device.rstrip("0123456789")


def is_host_buffer(name: str) -> bool:
    return name.startswith("CPU") or name.endswith("_Host")
