"""Divides a launch's layers among several cards.

A card's need is taken as its layers' bytes plus an overhead for its place: first, middle or last.
Neither depends on which cards there are, and the n largest cards always take their places by rank.
So whatever fits some cards also fits them with one more.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.estimate import estimate
from infercts.memory.overhead import idle_runtime
from infercts.memory.planning.cards import Card
from infercts.memory.planning.profile import Profile, launch_of
from infercts.memory.units import MIB


class _Needs(Struct, frozen=True):
    starts: list[int]  # the bytes of the layers before each one, and then of all
    tail: int  # the last block, any MTP head and the output stay together on the last card
    first: int
    middle: int
    last: int
    host: int

    def counts(self, rooms: Sequence[float]) -> list[int] | None:
        """Each card in turn takes as many layers as it can. None if the last cannot end it."""
        starts, layers = self.starts, len(self.starts) - 1
        counts, at = [], 0
        for place, room in enumerate(rooms[:-1]):
            left = room - (self.middle if place else self.first)
            end = bisect_right(starts, starts[at] + left, at + 1, layers - self.tail + 1) - 1
            counts.append(end - at)
            at = end
        fits = counts[0] and starts[-1] - starts[at] + self.last <= rooms[-1]
        return [*counts, layers - at] if fits else None

    def spare(self, cards: Sequence[Card]) -> float:
        """The most that can be left free on every card at once. Negative if they are too small."""
        low = -float(self.starts[-1] + self.first + self.last)
        high = max(card.usable for card in cards)
        low, high = (0, high) if self.counts([card.usable for card in cards]) else (low, 0)
        while high - low > MIB:
            spare = (low + high) / 2
            fits = self.counts([card.usable - spare for card in cards])
            low, high = (spare, high) if fits else (low, spare)
        return low


class Placed(Struct, frozen=True):
    profile: Profile  # with its devices and their shares
    spare: float  # on the fullest card
    host: int


class Splitter:
    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = list(cards)
        ranked = sorted(cards, key=lambda card: -card.usable)
        backends = dict.fromkeys(card.backend for card in ranked)
        self._pools = [[card for card in ranked if card.backend == b] for b in backends]
        self.largest = [pool[0] for pool in self._pools]  # of each backend
        self._pools += [ranked] * (len(backends) > 1)
        self._needs = cache(_needs)

    def splits(self, profile: Profile, window: int) -> Iterator[Placed]:
        """Over two cards or more, the fewest first, whether they fit or not."""
        for pool in (pool for pool in self._pools if len(pool) > 1):
            dearest = max((card.backend for card in pool), key=idle_runtime)
            if not (needs := self._needs(profile, window, dearest)):
                return
            for count in range(2, len(pool) + 1):
                # The ends need the most room: for staged weights, and for the output and a draft.
                by_rank = [*pool[1:count], pool[0]]
                as_given = [card for card in self._cards if card in by_rank]
                if needs.spare(by_rank) >= 0 and needs.spare(as_given) >= 0:
                    yield _placed(profile, needs, as_given)
                yield _placed(profile, needs, by_rank)


def _placed(profile: Profile, needs: _Needs, cards: Sequence[Card]) -> Placed:
    spare = needs.spare(cards)
    counts = needs.counts([card.usable - spare for card in cards]) or []
    used = {card.device: count for card, count in zip(cards, counts, strict=True) if count}
    placed = replace(profile, devices=tuple(used), split=tuple(used.values()))
    return Placed(placed, spare, needs.host)


def _needs(profile: Profile, window: int, backend: str) -> _Needs | None:
    """None where there are too few layers to divide."""
    files, launch = launch_of(profile, window)
    shape = files.model.shape
    layers, tail = min(launch.offload.layers, shape.blocks + 1), shape.blocks - shape.trunk + 2
    if layers <= tail:
        return None
    names = tuple(f"{backend}{index}" for index in range(layers))
    sizes = Counter[str]()
    a_card_each = replace(launch, devices=names, split=())
    for allocation in estimate(files, a_card_each, "without compute").allocations:
        sizes[allocation.buffer] += allocation.size
    third = max((layers - tail) // 3, 1)
    shares = (third, third, layers - 2 * third) if layers > tail + 1 else (1, tail)
    trial = replace(launch, devices=names[: len(shares)], split=shares)
    price = estimate(files, trial, "one block of each kind")
    overheads = price.runtime + price.margin
    for allocation in price.allocations:
        if allocation.kind == "compute":
            overheads[allocation.buffer] += allocation.size
    first, middle, last = (overheads[trial.devices[place]] for place in (0, -2, -1))
    starts = [0, *accumulate(sizes[name] for name in names)]
    return _Needs(starts, tail, max(first, middle), middle, max(last, middle), price.host_price)
