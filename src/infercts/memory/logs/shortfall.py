"""How much room a launch that failed had, as far as its log and its estimate can tell."""

from msgspec import Struct

from infercts.memory.estimate import Allocation, Estimate
from infercts.memory.launch import backend_of, is_host_buffer
from infercts.memory.logs.compare import device_of
from infercts.memory.logs.records import Failure, Load
from infercts.memory.overhead import idle_runtime
from infercts.memory.units import GIB, MIB

# Of the idle runtime, what is taken already when the log prints "MiB free": 527 MiB on an H100.
_TAKEN_AT_START = 500 * MIB
# No log gives a driver's limit on one buffer. It is 4 GiB for most, and else a lower power of two.
_USUAL_LIMIT, _AMD_PROPRIETARY_LIMIT = 4 * GIB, 2 * GIB


class Room(Struct, frozen=True):
    """On the device that failed, in bytes."""

    allocated: float | None  # by the buffers before the failure
    capacity: float | None  # for buffers and runtime together
    is_certain: bool  # False where the capacity is only the least that there must have been
    claimed: float | None = None  # a capacity, logged or given, that the failure disproves


def on_same_memory(buffer: str, other: str) -> bool:
    if is_host_buffer(buffer):
        return is_host_buffer(other) and other != "CPU_Mapped"  # the kernel can drop such pages
    return device_of(other) == device_of(buffer)


def price_on(estimate: Estimate, buffer: str) -> int:
    if not is_host_buffer(buffer):
        return estimate.price_on(device_of(buffer))
    return sum(a.size for a in estimate.allocations if on_same_memory(buffer, a.buffer))


def runtime_on(buffer: str) -> int:
    return 0 if is_host_buffer(buffer) or is_metal(buffer) else idle_runtime(buffer)


def is_metal(device: str) -> bool:
    return backend_of(device_of(device)) in ("Metal", "MTL")


def logged_capacity(load: Load, device: str) -> float | None:
    if device not in load.free_mib:
        return None
    capacity = load.free_mib[device] * MIB + _TAKEN_AT_START * (not is_metal(device))
    return min(capacity, load.total_mib.get(device, capacity) * MIB)


def room_of(load: Load, failed: Failure, estimate: Estimate | None, given: float | None) -> Room:
    allocated = _allocated(load, failed, estimate)
    known = [size for size in (given, logged_capacity(load, failed.buffer)) if size is not None]
    if allocated is None:
        return Room(None, min(known, default=None), is_certain=bool(known))
    held = allocated + runtime_on(failed.buffer)
    # Another process may have held some of what was said to be free.
    for capacity in known:
        if failed.mib is None or held + failed.mib * MIB > capacity:
            return Room(allocated, capacity, is_certain=True)
    return Room(allocated, held if allocated else None, False, claimed=min(known, default=None))


def _allocated(load: Load, failed: Failure, estimate: Estimate | None) -> float | None:
    if estimate and (is_host_buffer(failed.buffer) or not load.buffers):
        return estimated_before(load, failed, estimate)
    if not load.buffers and not load.free_mib:
        return None
    return MIB * sum(b.mib for b in load.buffers if on_same_memory(failed.buffer, b.buffer))


def estimated_before(load: Load, failed: Failure, estimate: Estimate) -> int:
    here = [a for a in estimate.allocations if on_same_memory(failed.buffer, a.buffer)]
    refused = None if load.oom_after_load else counterpart(failed, estimate)
    return sum(a.size for a in (here[: here.index(refused)] if refused else here))


def alike(failed: Failure, estimate: Estimate) -> list[Allocation]:
    """The estimate's buffers of the kind that failed, on any device."""
    return [a for a in estimate.allocations if (a.kind, a.context) == (failed.kind, failed.context)]


def counterpart(failed: Failure, estimate: Estimate) -> Allocation | None:
    here = [a for a in alike(failed, estimate) if on_same_memory(failed.buffer, a.buffer)]
    return min(here, key=lambda a: abs(a.size - (failed.mib or 0) * MIB), default=None)


def buffer_limit(load: Load, failed: Failure, room: Room) -> float | None:
    """The driver's limit on one buffer, if the log names one, or if nothing else explains it."""
    size = (failed.mib or 0) * MIB
    is_proprietary = any("AMD proprietary" in device for device in load.devices)
    usual = _AMD_PROPRIETARY_LIMIT if is_proprietary else _USUAL_LIMIT
    if failed.cause == "buffer limit" and size:
        return (failed.limit_mib or 0) * MIB or min(usual, 2 ** (int(size).bit_length() - 1))
    has_limits = backend_of(failed.buffer) in ("Vulkan", "SYCL") and failed.kind != "model"
    return usual if has_limits and room.claimed and size >= usual else None
