"""How much room a launch that failed had, as far as its log and its estimate can tell."""

from msgspec import Struct

from infercts.memory.estimate import Estimate
from infercts.memory.launch import is_host_buffer
from infercts.memory.logs.records import Failure, Load
from infercts.memory.overhead import IDLE_RUNTIME
from infercts.memory.units import MIB

# Of the idle runtime, what is taken already when the log prints "MiB free": 527 MiB on an H100.
_TAKEN_AT_START = 500 * MIB


class Room(Struct, frozen=True):
    """On the device that failed, in bytes."""

    allocated: float | None  # by the buffers before the failure
    capacity: float | None  # for buffers and runtime together
    is_certain: bool  # False where the capacity is only the least that there must have been


def on_same_memory(buffer: str, other: str) -> bool:
    return is_host_buffer(other) if is_host_buffer(buffer) else other == buffer


def price_on(estimate: Estimate, buffer: str) -> int:
    return estimate.host_price if is_host_buffer(buffer) else estimate.price_on(buffer)


def logged_capacity(load: Load, device: str) -> float | None:
    if device not in load.free_mib:
        return None
    capacity = load.free_mib[device] * MIB + _TAKEN_AT_START
    return min(capacity, load.total_mib.get(device, capacity) * MIB)


def room_of(load: Load, failed: Failure, estimate: Estimate | None, given: float | None) -> Room:
    allocated = _allocated(load, failed, estimate)
    runtime = 0 if is_host_buffer(failed.buffer) else IDLE_RUNTIME
    if given is not None and runtime:
        return Room(allocated, given, is_certain=True)
    capacity = logged_capacity(load, failed.buffer)
    if allocated is None:
        return Room(None, capacity, is_certain=capacity is not None)
    # Another process may have taken memory since the log printed what was free.
    if capacity is not None and (
        failed.mib is None or allocated + runtime + failed.mib * MIB > capacity
    ):
        return Room(allocated, capacity, is_certain=True)
    return Room(allocated, allocated + runtime if allocated else None, is_certain=False)


def _allocated(load: Load, failed: Failure, estimate: Estimate | None) -> float | None:
    if estimate and (is_host_buffer(failed.buffer) or not load.buffers):
        here = [a for a in estimate.allocations if on_same_memory(failed.buffer, a.buffer)]
        alike = [
            n for n, a in enumerate(here) if (a.kind, a.context) == (failed.kind, failed.context)
        ]
        end = min(
            alike, key=lambda n: abs(here[n].size - (failed.mib or 0) * MIB), default=len(here)
        )
        return sum(allocation.resident for allocation in here[:end])
    if not load.buffers and not load.free_mib:
        return None
    return MIB * sum(b.mib for b in load.buffers if on_same_memory(failed.buffer, b.buffer))


def logged_flags(load: Load) -> list[str]:
    """The log's own command, or else what its settings say of it."""
    if load.args is not None or not load.contexts:
        return load.args or []
    context = load.contexts[0]
    settings = {
        "-c": context.n_ctx,
        "-b": context.n_batch,
        "-ub": context.n_ubatch,
        "-np": context.n_seq_max,
        "-fa": {"enabled": "on", "disabled": "off"}.get(context.flash_attn or ""),
        "-ctk": context.type_k,
        "-ctv": context.type_v or context.type_k,
        "-ngl": load.gpu_layers,
        "--spec-type": "draft-mtp" if context.n_rs_seq else None,
        "--spec-draft-n-max": context.n_rs_seq or None,
        "-md": load.draft and load.draft.file,
    }
    flags = [
        word for name, value in settings.items() if value is not None for word in (name, str(value))
    ]
    return flags + ["-kvu"] * bool(context.kv_unified) + ["--swa-full"] * bool(context.swa_full)
