"""What servers that run at once take of a machine, and what they leave free."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct, field

from infercts.memory.launch import backend_of
from infercts.memory.planning.cards import Card
from infercts.memory.startup import Started

HOST_NAME = "host"


class Usage(Struct, frozen=True):
    devices: Counter[str] = field(default_factory=Counter)
    margins: Counter[str] = field(default_factory=Counter)  # which are part of `devices`
    host: int = 0  # after the load
    host_peak: int = 0  # with the prompt cache and the checkpoints full

    @classmethod
    def of(cls, started: Started, names: Mapping[str, str]) -> "Usage":
        """`names` has the machine's name for each device, where that is not the server's."""
        price = started.fitted.estimate
        devices = Counter({names.get(d, d): price.price_on(d) for d in price.runtime})
        margins = Counter({names.get(d, d): size for d, size in price.margin.items()})
        return cls(devices, margins, price.host_price, price.host_peak)

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            self.devices + other.devices,
            self.margins + other.margins,
            self.host + other.host,
            self.host_peak + other.host_peak,
        )

    def on_pool(self, cards: Mapping[str, Card]) -> int:
        """Of the device that shares the host's memory. Where no card says, the first local one."""
        shared = [device for device, card in cards.items() if card.unified]
        local = [device for device in self.devices if backend_of(device) != "RPC"]
        return sum(self.devices[device] for device in (shared or local)[:1])

    def spare(self, cards: Mapping[str, Card], ram: float | None, peak: bool) -> dict[str, float]:
        """On each memory whose size is known. Negative where it is too small."""
        used = {name: card for name, card in cards.items() if card.unified or name in self.devices}
        spare = {name: card.usable - self.devices[name] for name, card in used.items()}
        on_host = self.host_peak if peak else self.host
        if pool := next((name for name, card in cards.items() if card.unified), None):
            spare[pool] -= on_host
        elif ram is not None:
            spare[HOST_NAME] = ram - on_host
        return spare
