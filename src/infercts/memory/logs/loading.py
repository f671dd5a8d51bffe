"""One load while its log is read: which model and context each line belongs to."""

from typing import Any, Literal

from infercts.memory.estimate import Kind
from infercts.memory.launch import is_host_buffer
from infercts.memory.logs.model_lines import ModelLines
from infercts.memory.logs.privacy import anonymous
from infercts.memory.logs.records import (
    Buffer,
    Failure,
    Fit,
    Load,
    LoggedContext,
    LoggedModel,
    OtherBuffer,
)

_MAX_ENTRIES = 1000
_KINDS: dict[str, Kind] = {
    "model": "model",
    "KV": "kv",
    "RS": "rs",
    "output": "output",
    "compute": "compute",
    "MoE cache": "moe_cache",
}


class Loading:
    def __init__(self) -> None:
        self.load = Load(outcome="incomplete", program="llama.cpp", model=LoggedModel(), buffers=[])
        self.described = self._target = ModelLines()
        self.expects_draft = self.in_draft = self.is_serving = False
        self.is_stopping = False  # it was asked to, so a kill is no failure
        self.is_over_working_set = False
        self._context: LoggedContext | None = None
        self._has_failed = False
        self._projector_device = "CPU"
        self._projector: list[Buffer] = []  # of the encoder that is being loaded

    def successor(self) -> "Loading":
        """What is printed once a process holds for its later loads too."""
        following, load = Loading(), self.load
        following.load.program, following.load.build = load.program, load.build
        following.load.devices, following.load.total_mib = list(load.devices), dict(load.total_mib)
        if self._target.is_dry:
            following.load.args, following.load.free_mib = load.args, load.free_mib
            following.load.fit = load.fit
        return following

    @property
    def has_begun(self) -> bool:
        has_weights = any(buffer.kind != "projector" for buffer in self.load.buffers)
        has_ended = self._has_failed or bool(self.load.failed) or self.is_serving
        return has_weights or has_ended or self._target.is_dry

    @property
    def has_all_weights(self) -> bool:
        return self._context is not None and self._has("output", "kv", "compute")

    @property
    def has_ended(self) -> bool:
        has_failed = self._has_failed or bool(self.load.failed)
        return self._has("compute") or has_failed or self.is_serving

    @property
    def is_oversized(self) -> bool:
        load = self.load
        lists = load.buffers, load.other, load.contexts, load.devices
        return max(*(len(entries) for entries in lists), len(load.free_mib)) > _MAX_ENTRIES

    def _has(self, *kinds: Kind) -> bool:
        owner = self._owner
        return any(b.kind in kinds and b.context == owner for b in self.load.buffers)

    @property
    def _owner(self) -> str:
        return self._context.context if self._context else "draft" if self.in_draft else "target"

    def begin_model(self) -> LoggedModel:
        self.described, self._context, self._projector = ModelLines(), None, []
        if not self.expects_draft:
            self._target = self.described
        return self.described.model

    def announce_draft(self, from_file: bool) -> None:
        if self.has_begun and not self._target.is_dry:
            self.in_draft, self.expects_draft, self._context = True, from_file, None

    @property
    def context(self) -> LoggedContext:
        if not self._context:
            self._context = LoggedContext(self._owner)
            if self.described is self._target or not self.described.is_dry:
                self.load.contexts.append(self._context)
        return self._context

    @property
    def fit(self) -> Fit:
        self.load.fit = self.load.fit or Fit()
        return self.load.fit

    def set_context(self, name: str, value: Any) -> None:
        if getattr(self.context, name) is not None and self._has("output", "kv", "compute"):
            self._context = LoggedContext(f"context {len(self.load.contexts) + 1}")
            self.load.contexts.append(self._context)
        setattr(self.context, name, value)

    def add_buffer(self, label: str, name: str, mib: float) -> None:
        if self.described.is_dry:
            return
        self.expects_draft = False
        if label not in _KINDS:
            self.load.other.append(OtherBuffer(label, name, mib, self._owner))
            return
        kind = _KINDS[label]
        buffer = Buffer(kind, name, mib, self._owner if kind == "model" else self.context.context)
        _put(self.load.buffers, buffer, replaces=kind in ("compute", "output"))
        if not self._has_failed:  # llama.cpp found another way, as by giving up pipelining
            self.load.failed = None

    def begin_projector(self, device: str) -> None:
        if self.has_begun and not self._projector_follows_model():  # the first only measured
            self.load.buffers = [b for b in self.load.buffers if b.kind != "projector"]
        self._projector_device, self._projector = device, []

    def _projector_follows_model(self) -> bool:
        return not self.load.buffers or self.load.buffers[0].kind != "projector"

    def add_projector(
        self, part: Literal["weights", "compute"], name: str | None, mib: float
    ) -> None:
        buffer = Buffer("projector", name or self._projector_device, mib, "target", part)
        if part == "weights" and buffer in self.load.buffers:
            return  # each encoder of a file prints the whole file's size
        if _put(self._projector, buffer, replaces=True):
            self.load.buffers.append(buffer)

    def name_device(self, description: str | None) -> None:
        """Vulkan names a device once with its driver and once without."""
        devices = self.load.devices
        if description and not any(known.startswith(description) for known in devices):
            devices.append(description)

    def serve(self) -> None:
        if not self.is_serving and not self.load.failed:  # it got over any error before this
            self._has_failed, self.load.error = False, None
        self.is_serving, self._projector = True, []

    def device_named(self, index: str = "0", usual: str = "CUDA0") -> str:
        """ROCm's messages speak of CUDA, and Metal's device has had two names."""
        names = [*self.load.free_mib, *(buffer.buffer for buffer in self.load.buffers)]
        local = (name for name in names if not is_host_buffer(name) and "RPC" not in name)
        device = next(local, usual).partition("_")[0]
        return device if device == "Metal" else device.rstrip("0123456789") + index

    def refuse(self, name: str, mib: float | None) -> None:
        kind: Kind = "compute" if self.is_serving else "kv" if self._context else "model"
        if self._projector:
            kind = "projector"
        earlier = self.load.failed
        if earlier and earlier.cause == "buffer limit" and not self._has_failed:
            earlier.buffer, earlier.mib = name, mib or earlier.mib  # the driver spoke first
        elif not self._has_failed or not earlier:
            self.load.failed = Failure(kind, name, self._owner, mib)

    def refused_was(self, kind: Kind) -> None:
        if self.load.failed and self.load.failed.kind in _KINDS.values():
            self.load.failed.kind = kind

    def end_with(self, failure: Failure) -> None:
        """Of several reports of one failure the first stands, but the kernel's word is final."""
        earlier = self.load.failed
        is_echo = earlier and (self._has_failed or self.is_serving)
        if earlier and failure.cause in ("oom kill", "sigkill"):
            is_echo = earlier.kind != "prompt cache" and (
                failure.cause == "sigkill" or earlier.limit_mib is not None
            )
        if not is_echo:
            self.load.failed = failure
        self._has_failed = True

    def fail(self, cause: str | None) -> None:
        cause = cause and anonymous(cause)
        if self.is_serving:
            self.load.later_error = self.load.later_error or cause
        else:
            self._has_failed, self.load.error = True, self.load.error or cause

    def finished(self) -> Load | None:
        load = self.load
        if (self._target.is_dry and not load.failed) or not (self.has_begun or load.buffers):
            return None
        load.model = self._target.finished()
        if self.described is not self._target:
            load.draft = self.described.finished()
        if load.failed:
            load.error, load.later_error, load.oom_after_load = None, None, self.is_serving
            load.outcome = "loaded" if self.is_serving else "oom"
        elif self.is_serving or (self._has("compute") and not self._has_failed):
            load.outcome = "loaded"
            if self.is_over_working_set and not load.later_error:
                load.later_error = "its buffers are over Metal's recommended working set"
        elif self._has_failed:
            load.outcome = "error"
        return load


def _put(buffers: list[Buffer], new: Buffer, replaces: bool) -> bool:
    """Whether it was added, and did not replace an earlier reservation of the same buffer."""
    key = new.kind, new.buffer, new.context, new.part
    for old in buffers if replaces else ():
        if (old.kind, old.buffer, old.context, old.part) == key:
            old.mib = new.mib
            return False
    buffers.append(new)
    return True
