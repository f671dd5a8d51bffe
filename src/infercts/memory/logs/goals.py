"""What a change of flags must achieve to mend a failure."""

from collections.abc import Callable

from msgspec import Struct

from infercts.memory.estimate import Estimate
from infercts.memory.logs.records import Failure, Load
from infercts.memory.logs.shortfall import (
    Room,
    alike,
    counterpart,
    estimated_before,
    price_on,
    runtime_on,
)
from infercts.memory.units import MIB

Measure = Callable[[Estimate], float]  # in bytes
_WHOLE_BUFFER = 0.75  # a refused size under this share of its estimate is one tensor of it


class Goal(Struct, frozen=True):
    measure: Measure
    most: float
    subject: str = "needs"  # what the measure is, before its figure

    def is_met(self, estimate: Estimate) -> bool:
        return self.measure(estimate) <= self.most


def under_limit(failed: Failure, whole: Estimate, limit: float | None) -> Goal:
    """For a limit on one buffer. Where the log gives no size, the compute buffer must halve."""
    if failed.kind in ("scratch", "process"):
        failed = Failure("compute", failed.buffer, "target", failed.mib)
    own = counterpart(failed, whole)
    refused = (failed.mib or 0) * MIB or (own.size if own else 0)
    # llama.cpp spreads tensors over several buffers. Moving some away leaves the others as large.
    is_one_tensor = failed.kind != "compute" and (not own or refused < _WHOLE_BUFFER * own.size)

    def estimated(found: Estimate) -> int:
        if is_one_tensor:
            return sum(a.size for a in alike(failed, found))
        return max((a.size for a in alike(failed, found) if a.buffer == failed.buffer), default=0)

    scale = refused / max(estimated(whole), 1)  # another build's buffer may be larger than ours
    if not is_one_tensor:
        scale = max(scale, 1)
    most = limit - MIB if limit else refused / 2
    if not estimated(whole):  # these flags give no such buffer, so none can be shown to mend it
        most = -1
    return Goal(lambda found: scale * estimated(found), most, "that buffer takes")


def as_logged(load: Load, failed: Failure, whole: Estimate, room: Room) -> Measure:
    """An estimate's need where it failed, raised by whatever the log shows beyond `whole`.

    Another build's buffers may be larger than ours, and a log may hide some of its flags.
    """
    own = None if load.oom_after_load else counterpart(failed, whole)
    scale = max((failed.mib or 0) * MIB / own.size, 1) if own else 1
    unexplained = max((room.allocated or 0) - estimated_before(load, failed, whole), 0)
    if not own and failed.kind != "scratch":  # no flag that is known here changes it
        unexplained += (failed.mib or 0) * MIB * (not load.oom_after_load)

    def measure(found: Estimate) -> float:
        same = counterpart(failed, found)
        return (
            price_on(found, failed.buffer) + unexplained + (scale - 1) * (same.size if same else 0)
        )

    return measure


def within_room(load: Load, failed: Failure, whole: Estimate, room: Room) -> Goal | None:
    """It did fail, so a cure must need less than it did, whatever the figures say."""
    if room.capacity is None:
        return None
    measure, most = as_logged(load, failed, whole, room), room.capacity
    if (needed := measure(whole)) <= most or failed.kind == "scratch":
        # All that it is known to have got are its buffers, which leaves no scratch and no margin.
        beyond = whole.runtime[failed.buffer] + whole.margin[failed.buffer]
        most = min(most, needed - max(beyond - runtime_on(failed.buffer), MIB))
    return Goal(measure, most)


def within_ram(
    load: Load, failed: Failure, whole: Estimate, ram: float | None, is_shared: bool
) -> Goal | None:
    """For a server that outgrew the host. `is_shared` counts the device's memory in with it."""

    def peak(found: Estimate) -> float:
        return price_on(found, "CPU") + found.growth.total + found.device_price * is_shared

    def loaded(found: Estimate) -> float:
        return peak(found) - found.growth.total

    may_have_served = load.oom_after_load or not (load.buffers or load.model.file)
    measure = peak if may_have_served or ram is not None else loaded
    held = failed.limit_mib and failed.limit_mib * MIB + whole.device_price * is_shared
    if ram is not None and measure(whole) > ram:
        return Goal(measure, ram, "the host needs")
    if may_have_served and whole.growth.total:
        # Saving a prompt takes room beyond the cache's limit, so half of the growth is allowed.
        reached = min(peak(whole), max(held or peak(whole), loaded(whole)))
        return Goal(peak, (loaded(whole) + reached) / 2, "the host needs")
    return Goal(loaded, 0.9 * min(held, loaded(whole)), "the host needs") if held else None
