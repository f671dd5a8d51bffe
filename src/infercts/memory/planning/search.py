"""Finds the largest window that fits, then the best posture at that window."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.estimate import Detail, Estimate
from infercts.memory.launch import ALL_LAYERS
from infercts.memory.planning.profile import Decision, Profile, Spill, priced

SMALLEST_WINDOW, LARGEST_WINDOW = 8192, 2**24
_WINDOW_STEP = 4096
# A buffer's holes may make the next spill dearer, but not the one after that.
_SPILLS_TRIED = 2


class Room(Struct, frozen=True, kw_only=True):
    device: float
    unified: bool = False  # the host's buffers come out of `device` too, so spilling gains nothing
    host: float = math.inf
    host_if_spilled: float = math.inf
    spills_layers: bool = False  # as a last resort, at the smallest window

    def device_use(self, price: Estimate) -> int:
        return price.device_price + (price.host_price if self.unified else 0)

    def host_limit(self, spilled: bool) -> float:
        return min(self.host, self.host_if_spilled) if spilled else self.host


class Plan(Struct, frozen=True):
    profile: Profile
    decision: Decision
    estimate: Estimate

    @property
    def mtp_prefill(self) -> bool:
        return self.profile.prefill

    @property
    def overhead_bytes(self) -> int:
        """What the runtime takes, to give to `footprint_bytes`."""
        return self.estimate.runtime.total()


def windows(
    profile: Profile, most: int = LARGEST_WINDOW, least: int = SMALLEST_WINDOW
) -> list[int]:
    """Largest first. A model that was trained on less than `least` gets all that it has."""
    top = min(profile.files.model.shape.trained_context or SMALLEST_WINDOW, most)
    return [top, *reversed(range(least, top, _WINDOW_STEP))]


class Planner:
    """The order of candidates does not depend on the room, so more never gives a worse plan."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self._price = cache(priced)

    def search(
        self, postures: Sequence[Profile], sizes: Sequence[int], spills_up_to: int
    ) -> Plan | None:
        """`postures` are in order of preference. Only the last may spill, where none fits."""
        leanest = postures[-1]

        def spills(window: int) -> list[Profile]:
            return self.spills(leanest, window) if window <= spills_up_to else []

        def is_promising(window: int) -> bool:
            if window == sizes[-1] or self._may_fit(leanest, window):
                return True
            return any(
                self._may_fit(spill, window) for spill in spills(window)[::-1][:_SPILLS_TRIED]
            )

        def candidates(window: int) -> Iterator[Profile]:
            if self._may_fit(leanest, window):
                yield from postures
            ladder = spills(window)
            yield from ladder[
                bisect_left(ladder, True, key=lambda p: self._leaves_room(p, window)) :
            ]

        first = 0 if is_promising(sizes[0]) else bisect_left(sizes, True, lo=1, key=is_promising)
        for window in sizes[first:]:
            for profile in candidates(window):
                if self._may_fit(profile, window) and self._fits(profile, window, "exact"):
                    decision = Decision(window, profile.single_slot, profile.spill)
                    planned = replace(profile, counts_host=self.room.unified)
                    return Plan(planned, decision, self._price(profile, window, "exact"))
        return None

    def spills(self, profile: Profile, window: int) -> list[Profile]:
        """Those that the host can hold, from the least to the most."""
        model, limit = profile.files.model, self.room.host_limit(spilled=True)
        if self.room.unified:
            return []
        experts = model.shape.trunk if model.has_experts else 0
        ladder = [Spill(count + 1) for count in range(experts)]
        if self.room.spills_layers and window <= SMALLEST_WINDOW:
            ladder += [Spill(experts, layers) for layers in range(model.shape.blocks, 0, -1)]
        spilled = [replace(profile, spill=spill) for spill in ladder]

        def overflows(candidate: Profile) -> bool:
            # Experts take their caches nowhere, so one price serves for every window.
            asked = window if candidate.spill.gpu_layers != ALL_LAYERS else SMALLEST_WINDOW
            return self._price(candidate, asked, "without compute").host_price > limit

        if limit == math.inf or not spilled or not overflows(spilled[-1]):
            return spilled
        return spilled[: bisect_left(spilled, True, key=overflows)]

    def _leaves_room(self, profile: Profile, window: int) -> bool:
        return self._price(profile, window, "without compute").device_price <= self.room.device

    def _may_fit(self, profile: Profile, window: int) -> bool:
        rough: tuple[Detail, ...] = ("without compute", "one block of each kind")
        return all(self._fits(profile, window, detail) for detail in rough)

    def _fits(self, profile: Profile, window: int, detail: Detail) -> bool:
        price = self._price(profile, window, detail)
        on_host = price.host_price <= self.room.host_limit(bool(profile.spill))
        return on_host and self.room.device_use(price) <= self.room.device
