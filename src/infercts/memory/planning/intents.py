"""Quality, Balanced and Speed: what each prefers, and what it gives up first."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.estimate import Estimate
from infercts.memory.planning.profile import Profile, priced
from infercts.memory.planning.search import (
    LARGEST_WINDOW,
    SMALLEST_WINDOW,
    Plan,
    Planner,
    Room,
    windows,
)

EVERYDAY_WINDOW, SPEED_WINDOW = 32768, 16384
Postures = Callable[[Profile], list[Profile]]


def postures_of(profile: Profile) -> list[Profile]:
    """The prefill microbatch is given up first, then the server's four slots."""
    return [replace(profile, prefill=True), profile, replace(profile, single_slot=True)]


def postures_or_no_head(profile: Profile) -> list[Profile]:
    without_head = [replace(profile, mtp=False, single_slot=True)] if profile.mtp else []
    return postures_of(profile) + without_head


def plan_intents(
    finer: Sequence[Profile],
    usual: Profile,
    coarser: Sequence[Profile],
    postures: Postures,
    room: Room,
) -> dict[str, Plan]:
    """The profiles are one model's quants, best first. An intent that cannot fit is left out."""
    planner = Planner(room)

    def first(quants: Sequence[Profile], most: int, least: int = SMALLEST_WINDOW) -> Plan | None:
        found = (planner.search(postures(q), windows(q, most, least), most) for q in quants)
        return next(filter(None, found), None)

    # A finer quant must leave Speed's window, or gaining it would shrink that.
    quality = first(finer, LARGEST_WINDOW, SPEED_WINDOW) or first([usual], LARGEST_WINDOW)
    balanced = first([usual], EVERYDAY_WINDOW)
    most = min(SPEED_WINDOW, quality.decision.window if quality else SMALLEST_WINDOW)
    speed = None
    for quant in (usual, *coarser):
        caches = [
            posture
            for cache in ("f16", "q4_0")
            for posture in postures(replace(quant, cache=cache))
        ]
        speed = speed or planner.search(caches, windows(quant, most), most)
    plans = {"quality": quality, "balanced": balanced, "speed": speed}
    return {intent: plan for intent, plan in plans.items() if plan}


class Nearest(Struct, frozen=True):
    """The launch that comes closest to fitting, and the bytes that it lacks."""

    profile: Profile
    window: int
    estimate: Estimate
    device_short: float  # on the fullest card
    host_short: float


def nearest(leanest: Profile, room: Room) -> Nearest:
    window, planner = windows(leanest)[-1], Planner(room)

    def host_short(profile: Profile, price: Estimate) -> float:
        return max(price.host_price - room.host_limit(bool(profile.spill)), 0)

    def lacking(placed: tuple[Profile, float]) -> tuple[float, float]:
        profile, spare = placed
        price = priced(profile, window, "one block of each kind")
        return host_short(profile, price), max(-spare, 0)

    candidates = [leanest, *planner.spills(leanest, window)[-3:]]
    best, spare = min((planner.closest(profile, window) for profile in candidates), key=lacking)
    price = priced(best, window)
    return Nearest(best, window, price, max(-spare, -room.spare(price), 0), host_short(best, price))
