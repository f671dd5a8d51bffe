"""The contents of a fixture. docs/memory-fixtures.md describes each field."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from infercts.memory.estimate import Kind

FORMAT = 1

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(gt=0)]
Mib = Annotated[float, Meta(ge=0, le=1e12)]


class _Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Buffer(_Record):
    kind: Kind
    buffer: str
    mib: Mib
    context: str
    part: Literal["weights", "compute"] | None = None  # of a projector


class OtherBuffer(_Record):
    label: str
    buffer: str
    mib: Mib
    context: str


class Failure(_Record):
    # Scratch is what the runtime takes beyond the buffers, and the process is all of its memory.
    kind: Kind | Literal["scratch", "prompt cache", "process"]
    buffer: str
    context: str
    mib: Mib | None = None
    cause: Literal["refused", "buffer limit", "working set", "oom kill", "sigkill"] = "refused"
    limit_mib: Mib | None = None  # on one buffer, or on what the process held when it was killed


class Fit(_Record):
    """What --fit changed."""

    n_ctx: Count | None = None
    layers: dict[str, Count] = {}
    overflowing: dict[str, Count] = {}  # layers whose experts did not all fit the device


class LoggedModel(_Record):
    file: str | None = None
    name: str | None = None
    architecture: str | None = None
    quant: str | None = None
    tensors: Count | None = None
    mib: Mib | None = None
    shape: dict[str, int | list[int]] = {}  # under GGUF's keys


class LoggedContext(_Record):
    context: str
    n_ctx: Positive | None = None
    n_ctx_seq: Count | None = None
    n_seq_max: Positive | None = None
    n_batch: Count | None = None
    n_ubatch: Count | None = None
    n_rs_seq: Count | None = None
    flash_attn: str | None = None
    flash_attn_resolved: str | None = None
    mla_attn: Count | None = None
    kv_unified: bool | None = None
    swa_full: bool | None = None  # None where the build made no cache for windowed layers
    type_k: str | None = None
    type_v: str | None = None


class Difference(_Record):
    """So much more than the estimate was logged, for a known reason."""

    kind: Kind
    mib: float
    reason: Annotated[str, Meta(min_length=1)]
    context: str = "target"


class Runtime(_Record):
    """The process's whole use of the device, by nvidia-smi."""

    after_load_mib: Mib
    after_prompt_mib: Mib
    prompt_tokens: Count


class Load(_Record, kw_only=True):
    outcome: Literal["loaded", "oom", "error", "incomplete"]
    program: str
    build: Count | None = None
    devices: list[str] = []
    total_mib: dict[str, Count] = {}
    free_mib: dict[str, Count] = {}  # before the load
    model: LoggedModel
    draft: LoggedModel | None = None
    args: list[str] | None = None  # the flags that bear on memory, where the log has its command
    fit: Fit | None = None
    gpu_layers: Count | None = None
    contexts: list[LoggedContext] = []
    buffers: list[Buffer]
    other: list[OtherBuffer] = []
    failed: Failure | None = None
    error: str | None = None
    oom_after_load: bool = False
    later_error: str | None = None  # the first sign of any other trouble once it had loaded
    runtime: Runtime | None = None
    differences: list[Difference] = []


class Provenance(_Record):
    log: str | None = None
    sha256: str | None = None
    source: str | None = None
    licence: str | None = None
    note: str | None = None


class Fixture(_Record):
    format: int
    provenance: Provenance
    loads: Annotated[list[Load], Meta(min_length=1)]
