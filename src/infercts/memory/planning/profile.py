"""A model in a launch posture: its flags, and what they cost."""

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.context import has_flash_kernel
from infercts.memory.estimate import Detail, Estimate, Files, estimate
from infercts.memory.flags import read_flags, split_flags
from infercts.memory.launch import ALL_LAYERS, Launch

LEAN_MICROBATCH, PREFILL_MICROBATCH = Launch().microbatch, 2048


class Spill(Struct, frozen=True):
    """Weights left on the host."""

    experts: int = 0  # of so many blocks, from the first
    gpu_layers: int = ALL_LAYERS

    def __bool__(self) -> bool:
        return bool(self.experts) or self.gpu_layers != ALL_LAYERS


class Limits(Struct, frozen=True):
    """On what the server adds to the host's memory later. None leaves the server's default."""

    checkpoints: int | None = None
    prompt_cache_mib: int | None = None


class Profile(Struct, frozen=True, kw_only=True):
    files: Files
    model_file: str
    head_file: str | None = None  # an MTP head in a file of its own
    projector_file: str | None = None
    quant: str = ""
    compute_rate: int = 0  # the catalog's bytes for each microbatch token and window token
    inherited: tuple[str, ...] = ()  # flags that the server gets from variables and config.ini
    devices: tuple[str, ...] = ("CUDA0",)
    split: tuple[int, ...] = ()  # the layers on each, where there are several
    present: int = 1  # the machine's cards, used or not
    unified: bool = False
    counts_host: bool = True  # False once it is planned for a card with memory of its own

    cache: str = "q8_0"
    mtp: bool = False
    prefill: bool = False
    single_slot: bool = False
    spill: Spill = Spill()
    limits: Limits = Limits()

    @property
    def has_head(self) -> bool:
        return bool(self.head_file) or self.files.model.has_head

    @property
    def window_compute_per_token(self) -> int:
        """A rule of thumb for how compute buffers grow with the window. No price uses it."""
        microbatch = PREFILL_MICROBATCH if self.prefill else LEAN_MICROBATCH
        return self.compute_rate * microbatch * (2 if self.mtp else 1)

    @property
    def usable_cache(self) -> str:
        shape = self.files.model.shape
        in_blocks = all(layer.key % 32 == layer.value % 32 == 0 for layer in shape.layer_kinds)
        return self.cache if in_blocks and has_flash_kernel(shape) else "f16"


class Decision(Struct, frozen=True):
    window: int
    single_slot: bool = False
    spill: Spill = Spill()
    limits: Limits = Limits()

    @property
    def spilled(self) -> bool:
        return bool(self.spill)


def posture_profile(profile: Profile, *, mtp_capable: bool, mtp_prefill: bool) -> Profile:
    """`profile` with or without its MTP head, at the prefill microbatch or the lean one."""
    return replace(profile, mtp=mtp_capable and profile.has_head, prefill=mtp_prefill)


def launch_args(
    profile: Profile, decision: Decision, *, mtp_capable: bool, uma: bool, mtp_prefill: bool
) -> list[str]:
    """llama-server's flags for a decision, all but `-m`."""
    posture = posture_profile(profile, mtp_capable=mtp_capable, mtp_prefill=mtp_prefill)
    decided = replace(
        posture, single_slot=decision.single_slot, spill=decision.spill, limits=decision.limits
    )
    return flags_of(decided, decision.window, unified_memory=uma)


def flags_of(profile: Profile, window: int, unified_memory: bool = False) -> list[str]:
    """A default is spelt out only where an inherited flag would otherwise replace it."""
    model, cache, limits = profile.files.model, profile.usable_cache, profile.limits
    inherited = {flag.setting for flag in split_flags(profile.inherited)}
    if unified_memory:  # both would take from the same pool
        limits = Limits(limits.checkpoints or 0, prompt_cache_mib=0)
    microbatch = PREFILL_MICROBATCH if profile.prefill else LEAN_MICROBATCH
    every_card = tuple(f"CUDA{index}" for index in range(profile.present))
    flags = ["-c", str(window), "-ngl", str(profile.spill.gpu_layers), "--fit", "off"]
    flags += ["-fa", "on" if has_flash_kernel(model.shape) else "off"]
    optional: list[tuple[object, list[object]]] = [
        (cache != "f16" or inherited & {"cache_k", "cache_v"}, ["-ctk", cache, "-ctv", cache]),
        (profile.single_slot or "slots" in inherited, ["-np", 1 if profile.single_slot else -1]),
        (profile.prefill or "microbatch" in inherited, ["-ub", microbatch]),
        (profile.spill.experts, ["--n-cpu-moe", profile.spill.experts]),
        (model.lazy_table("auto"), ["--lazy-mode", "on"]),  # integrated GPUs turn `auto` off
        (profile.mtp, ["--spec-type", "draft-mtp"]),
        (profile.mtp and profile.head_file, ["-md", profile.head_file]),
        (profile.projector_file, ["--mmproj", profile.projector_file]),
        (
            profile.devices != every_card or inherited & {"devices", "split", "peers"},
            ["-dev", ",".join(profile.devices)],
        ),
        (profile.split, ["-ts", ",".join(map(str, profile.split))]),
        ("split_mode" in inherited, ["-sm", "layer"]),
        (limits.prompt_cache_mib is not None, ["--cache-ram", limits.prompt_cache_mib]),
        (limits.checkpoints is not None, ["--ctx-checkpoints", limits.checkpoints]),
    ]
    return flags + [str(word) for wanted, words in optional if wanted for word in words]


def launch_of(profile: Profile, window: int) -> tuple[Files, Launch]:
    """By way of its flags, so that `infercts estimate` gives the same for them."""
    launch = read_flags([*profile.inherited, *flags_of(profile, window, profile.unified)])[0]
    files = profile.files if launch.draft_file else replace(profile.files, draft=None)
    return files, replace(launch, integrated=profile.unified)


def priced(profile: Profile, window: int, detail: Detail = "exact") -> Estimate:
    return estimate(*launch_of(profile, window), detail)


def footprint_bytes(profile: Profile, window: int, *, overhead_bytes: int = 0) -> int:
    """The launch's buffers and their margin, plus `overhead_bytes` for the runtime.

    The host's buffers count too, except in a profile that was planned for a discrete card.
    """
    if window < 1:
        raise InputError(f"the window must be at least 1, not {window}")
    price = priced(profile, window)
    on_host = price.host_price if profile.counts_host else 0
    return price.device_price - price.runtime.total() + on_host + overhead_bytes
