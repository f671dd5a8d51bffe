"""What a llama-server command line asks for, with the server's defaults."""

from typing import Literal

from msgspec import Struct

HOST = -1  # in place of an index into Launch.devices
ALL_LAYERS = 999
AUTO_SLOTS = 4
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


class Override(Struct, frozen=True):
    """Sends the tensors whose names match to a device."""

    pattern: str
    device: str = "CPU"
    below_block: int | None = None  # only those of the blocks before this one


class Offload(Struct, frozen=True):
    layers: int = ALL_LAYERS
    overrides: tuple[Override, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    context: int = 0  # 0 is the trained context
    batch: int = 2048
    microbatch: int = 512
    slots: int = AUTO_SLOTS
    unified: bool = True
    flash_attention: Literal["on", "off", "auto"] = "auto"
    cache_k: str = "f16"
    cache_v: str = "f16"
    full_window: bool = False
    cache_on_device: bool = True
    embeddings: bool = False

    devices: tuple[str, ...] = ("CUDA0",)
    split: tuple[float, ...] = ()  # each device's share of the layers; equal where empty
    offload: Offload = Offload()
    op_offload: bool = True
    mapped: bool = True
    pinned: bool = True
    lazy: Literal["on", "off", "auto"] = "auto"

    speculation: tuple[str, ...] = ()
    draft_depth: int = 3
    draft_file: str | None = None
    draft_offload: Offload = Offload()
    draft_cache_k: str = "f16"
    draft_cache_v: str = "f16"

    projector_file: str | None = None
    projector_on_device: bool = True

    @property
    def mtp(self) -> bool:
        return "draft-mtp" in self.speculation

    @property
    def host_buffer(self) -> str:
        """llama.cpp's name for the memory that it shares with the first device."""
        backend = self.devices[0].rstrip("0123456789") if self.devices else None
        return "CPU" if backend in (None, "MTL", "Metal") else f"{backend}_Host"

    def buffer_on(self, device: int, host: str = "CPU") -> str:
        return host if device == HOST else self.devices[device]


def is_host_buffer(name: str) -> bool:
    return name.startswith("CPU") or name.endswith("_Host")
