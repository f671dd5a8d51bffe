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
from infercts.memory.launch import ALL_LAYERS, is_host_buffer
from infercts.memory.overhead import idle_runtime
from infercts.memory.planning.cards import Card
from infercts.memory.planning.profile import Profile, launch_of
from infercts.memory.shape import Shape
from infercts.memory.units import FLOAT, MIB

# How many copies of activations a card may hold beyond a trial's, where its first block differs.
_CROSSING_TENSORS = 8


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
        self._layer_sizes, self._overheads = cache(_layer_sizes), cache(_overheads)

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

    def _needs(self, profile: Profile, window: int, backend: str) -> _Needs | None:
        """None where there are too few layers to divide."""
        shape, alike = profile.files.model.shape, profile
        sizes, on_host = self._layer_sizes(profile, window, backend)
        if len(sizes) <= _tail(shape):
            return None
        if profile.spill.gpu_layers != ALL_LAYERS:  # how many are on the host changes no overhead
            half = max(shape.blocks // 2, _tail(shape) + 1)
            alike = replace(profile, spill=replace(profile.spill, gpu_layers=half))
        first, middle, last, host = self._overheads(alike, window, backend)
        return _Needs([0, *accumulate(sizes)], _tail(shape), first, middle, last, on_host + host)


def _placed(profile: Profile, needs: _Needs, cards: Sequence[Card]) -> Placed:
    spare = needs.spare(cards)
    counts = needs.counts([card.usable - spare for card in cards]) or []
    used = {card.device: count for card, count in zip(cards, counts, strict=True) if count}
    placed = replace(profile, devices=tuple(used), split=tuple(used.values()))
    return Placed(placed, spare, needs.host)


def _tail(shape: Shape) -> int:
    return shape.blocks - shape.trunk + 2


def _layer_sizes(profile: Profile, window: int, backend: str) -> tuple[list[int], int]:
    """Of each layer on a GPU, from a launch with a card for each, and what the host holds."""
    files, launch = launch_of(profile, window)
    layers = min(launch.offload.layers, files.model.shape.blocks + 1)
    names = tuple(f"{backend}{index}" for index in range(layers))
    price = estimate(files, replace(launch, devices=names, split=()), "without compute")
    sizes = Counter[str]()
    for allocation in price.allocations:
        sizes[allocation.buffer] += allocation.size
    return [sizes[name] for name in names], price.host_price


def _overheads(profile: Profile, window: int, backend: str) -> tuple[int, int, int, int]:
    """Of the first, a middle and the last card, and of the host.

    Each is from a trial in which that card holds nearly all blocks, and so needs the most.
    """
    files, launch = launch_of(profile, window)
    shape = files.model.shape
    layers, tail = min(launch.offload.layers, shape.blocks + 1), _tail(shape)
    trials = [(0, (layers - tail, tail)), (1, (1, layers - tail - 1, tail)), (1, (1, layers - 1))]
    crossing = _CROSSING_TENSORS * FLOAT * shape.embedding * launch.microbatch
    on_cards, on_host = [], 0
    for place, shares in trials:
        names = tuple(f"{backend}{index}" for index in range(len(shares)))
        price = estimate(
            files, replace(launch, devices=names, split=shares), "one block of each kind"
        )
        compute = Counter[str]()
        for allocation in (a for a in price.allocations if a.kind == "compute"):
            compute["host" if is_host_buffer(allocation.buffer) else allocation.buffer] += (
                allocation.size
            )
        on_cards.append((compute + price.runtime + price.margin)[names[place]] + crossing)
        on_host = max(on_host, compute["host"])
    first, middle, last = on_cards
    return first, middle, last, on_host
