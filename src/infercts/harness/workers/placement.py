"""Decides which card each worker gets. A card takes no more workers than its memory holds."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec
import torch

from infercts.harness.cases.machine import cores, this_machine
from infercts.provenance import KIT, part_digests
from infercts.targets.detect import bindings

# No case takes more than 5.3 GiB, beside a worker's context of 0.7 GiB.
WORKER_BYTES = 6 * 2**30
_MOST_WORKERS_A_CARD = 16


class Gpu(msgspec.Struct, frozen=True):
    id: str
    model: str
    free_bytes: int | None  # None if it does not say, which its worker will explain
    variables: dict[str, str]  # with which a process sees this card alone

    @property
    def room(self) -> int:
        return 1 if self.free_bytes is None else self.free_bytes // WORKER_BYTES


class Host(msgspec.Struct, frozen=True):
    gpus: list[Gpu]
    kit: str = str(KIT)
    digests: dict[str, str] = {}


def visible_gpus() -> list[Gpu]:
    if this_machine().card is None:
        return []
    found: list[Gpu] = []
    for number, variables in enumerate(bindings()):
        try:
            card = torch.cuda.get_device_properties(number)
            name, model = str(getattr(card, "uuid", variables)), card.name
            name += f"/{number}" * any(name == gpu.id for gpu in found)  # partitions of one card
            found.append(Gpu(name, model, torch.cuda.mem_get_info(number)[0], variables))
        except RuntimeError:
            found.append(Gpu(str(variables), found[0].model if found else "", None, variables))
    return found


def describe_this_host() -> bytes:
    """For a controller elsewhere."""
    return msgspec.json.encode(Host(visible_gpus(), digests=part_digests(KIT)))


def alike(gpus: list[Gpu]) -> list[Gpu]:
    """One result is about one model of card: the first that is visible."""
    return [gpu for gpu in gpus if gpu.model == gpus[0].model]


def usual_workers(gpus: list[Gpu]) -> int:
    room = sum(min(gpu.room, _MOST_WORKERS_A_CARD) for gpu in alike(gpus))
    return max(1, min(cores(), room if gpus else _MOST_WORKERS_A_CARD))


@dataclass
class Seating:
    """Workers so far, by host and card, since several --tx may reach the same one."""

    taken: Counter[tuple[str, str]] = field(default_factory=Counter)

    def seat(self, host: str, gpus: list[Gpu]) -> Gpu | None:
        """The least busy card with room. Where none has any, the first worker tries the freest."""
        usable = alike(gpus)
        workers = {gpu.id: self.taken[host, gpu.id] for gpu in usable}
        if roomy := [gpu for gpu in usable if workers[gpu.id] < gpu.room]:
            chosen = min(roomy, key=lambda gpu: workers[gpu.id])
        elif any(workers.values()):
            return None
        else:
            chosen = max(usable, key=lambda gpu: gpu.free_bytes or 0)
        self.taken[host, chosen.id] += 1
        return chosen
