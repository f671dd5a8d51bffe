"""Finds the largest window that fits, then the best posture at that window."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.estimate import Detail, Estimate
from infercts.memory.launch import ALL_LAYERS, Launch
from infercts.memory.overhead import IDLE_RUNTIME
from infercts.memory.planning.cards import Card
from infercts.memory.planning.profile import Decision, Limits, Profile, Spill, priced
from infercts.memory.planning.split import Splitter
from infercts.memory.units import MIB

SMALLEST_WINDOW, LARGEST_WINDOW = 8192, 2**24
_WINDOW_STEP = 4096
# A buffer's holes may make the next spill dearer, but not the one after that.
_SPILLS_TRIED = 2


class Room(Struct, frozen=True, kw_only=True):
    device: float  # of all the cards together
    cards: tuple[Card, ...] = ()  # where there are several
    unified: bool = False  # the host's buffers come out of `device` too, so spilling gains nothing
    host: float = math.inf
    host_if_spilled: float = math.inf
    spills_layers: bool = False  # as a last resort, at the smallest window
    checkpoints: int = 0  # that one pool keeps room for in each slot, above the smallest window

    def device_use(self, price: Estimate) -> int:
        return price.device_price + (price.host_price if self.unified else 0)

    def spare(self, price: Estimate) -> float:
        """On the fullest card, after the load."""
        used = (card for card in self.cards if card.device in price.runtime)
        on_each = (card.usable - price.price_on(card.device) for card in used)
        return min(on_each, default=self.device - self.device_use(price))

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
        self._splitter = Splitter(room.cards)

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
                for placed in self._promising(profile, window):
                    if self._fits(placed, window, "exact"):
                        return self._plan(placed, window)
        return None

    def _plan(self, profile: Profile, window: int) -> Plan:
        """The prompt cache and the checkpoints get what the launch leaves of the host's memory."""
        room, price = self.room, self._price(profile, window, "exact")
        left = room.host_limit(bool(profile.spill)) - price.host_price
        growth, limits = price.growth, Limits()
        in_each_slot = growth.checkpoint * growth.slots
        if room.unified:
            count = (
                min(room.spare(price) // in_each_slot, Launch().checkpoints) if in_each_slot else 0
            )
            limits = Limits(checkpoints=int(count))
        elif growth.total > left:
            share = max(left / 2, left - growth.prompt_cache)
            count = min(share // in_each_slot, growth.per_slot) if in_each_slot else 0
            size = min(left - count * in_each_slot, growth.prompt_cache)
            limits = Limits(int(count) if in_each_slot else None, int(size // MIB))
        planned = replace(profile, limits=limits, unified=room.unified, counts_host=room.unified)
        if planned.unified != profile.unified:
            price = self._price(planned, window, "exact")
        price = replace(price, growth=self._price(planned, window, "without compute").growth)
        return Plan(planned, Decision(window, profile.single_slot, profile.spill, limits), price)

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

    def closest(self, profile: Profile, window: int) -> tuple[Profile, float]:
        """The placement that comes closest to fitting, and about what it leaves on a card."""
        alone = [
            (placed, self.room.spare(self._price(placed, window, "one block of each kind")))
            for placed in self._alone(profile)
        ]
        split = [(each.profile, each.spare) for each in self._splitter.splits(profile, window)]
        return max(alone + split, key=lambda pair: pair[1])

    def _alone(self, profile: Profile) -> list[Profile]:
        on_one = [replace(profile, devices=(card.device,)) for card in self._splitter.largest]
        return on_one or [profile]

    def _leaves_room(self, profile: Profile, window: int) -> bool:
        price = self._price(profile, window, "without compute")
        if not self.room.cards:
            return price.device_price <= self.room.device
        for_buffers = sum(max(card.usable - IDLE_RUNTIME, 0) for card in self.room.cards)
        return price.device_price - price.overhead <= for_buffers

    def _may_fit(self, profile: Profile, window: int) -> bool:
        return any(self._promising(profile, window))

    def _promising(self, profile: Profile, window: int) -> Iterator[Profile]:
        """The placements that no rough price rules out, on the fewest cards first."""
        rough: tuple[Detail, ...] = ("without compute", "one block of each kind")
        for placed in self._alone(profile):
            if all(self._fits(placed, window, detail) for detail in rough):
                yield placed
        if self.room.cards and self._leaves_room(profile, window):
            limit = self.room.host_limit(bool(profile.spill))
            for split in self._splitter.splits(profile, window):
                if split.spare >= 0 and split.host <= limit:
                    yield split.profile

    def _fits(self, profile: Profile, window: int, detail: Detail) -> bool:
        room, price = self.room, self._price(profile, window, detail)
        count = room.checkpoints if room.unified and window > SMALLEST_WINDOW else 0
        on_host = price.host_price <= room.host_limit(bool(profile.spill))
        return on_host and room.spare(price) >= count * price.growth.checkpoint * price.growth.slots
