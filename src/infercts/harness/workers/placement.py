"""Decides which card each worker gets, and how much of its memory their cases may book."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec
import torch

from infercts.harness.cases.machine import this_machine
from infercts.harness.cases.resources import available_memory, cores
from infercts.provenance import KIT, part_digests
from infercts.targets.detect import count_cards, describe_card

_GIB = 2**30
LARGEST_CASE_BYTES = 10 * _GIB
_CONTEXT_BYTES = _GIB  # of a worker on its card: 0.7 GiB, and the small tensors that go unbooked
_HOST_BYTES = 3 * _GIB  # of a worker on the host: 0.9 GiB, and its oracles' float64 tensors
_MOST_WORKERS = 16
_MOST_WORKERS_ON_AMD = 4  # more overfill the driver's run list, and stall
_LEAST_MARGIN = 8 * _GIB  # for the host, which can freeze when one shared pool runs out


class Gpu(msgspec.Struct, frozen=True):
    id: str
    model: str
    free_bytes: int | None  # None if it does not say, which its worker will explain
    variables: dict[str, str]  # with which a process sees this card alone
    worker_bytes: int = _CONTEXT_BYTES
    most_workers: int = _MOST_WORKERS

    @property
    def room(self) -> int:
        """The workers that still leave room for the largest case."""
        if self.free_bytes is None:
            return 1
        spare = max(0, self.free_bytes - LARGEST_CASE_BYTES)
        return min(spare // self.worker_bytes, self.most_workers)

    def bookable_bytes(self, workers: int) -> int:
        return max(0, (self.free_bytes or 0) - workers * self.worker_bytes)


class Host(msgspec.Struct, frozen=True):
    gpus: list[Gpu]
    kit: str = str(KIT)
    digests: dict[str, str] = {}


def visible_gpus() -> list[Gpu]:
    if this_machine().card is None:
        return []
    found: list[Gpu] = []
    for number, variables in enumerate(count_cards()[0]):
        try:
            gpu = _described(number, variables)
        except RuntimeError:
            gpu = Gpu(str(variables), found[0].model if found else "", None, variables)
        if any(gpu.id == other.id for other in found):  # partitions of one card
            gpu = msgspec.structs.replace(gpu, id=f"{gpu.id}/{number}")
        found.append(gpu)
    return found


def _described(number: int, variables: dict[str, str]) -> Gpu:
    card = describe_card(torch.cuda.get_device_properties(number), rocm=bool(torch.version.hip))
    most = _MOST_WORKERS_ON_AMD if card.target.is_amd else _MOST_WORKERS
    name = card.id or str(variables)
    if not card.is_integrated:
        return Gpu(
            name, card.model, torch.cuda.mem_get_info(number)[0], variables, most_workers=most
        )
    # The runtime's free memory leaves out the page cache, which the kernel would give up.
    free = min(available_memory(), card.memory_bytes) - max(_LEAST_MARGIN, card.memory_bytes // 5)
    return Gpu(name, card.model, free, variables, _CONTEXT_BYTES + _HOST_BYTES, most)


def describe_this_host() -> bytes:
    """For a controller elsewhere."""
    return msgspec.json.encode(Host(visible_gpus(), digests=part_digests(KIT)))


def alike(gpus: list[Gpu]) -> list[Gpu]:
    """One result is about one model of card: the first that is visible."""
    return [gpu for gpu in gpus if gpu.model == gpus[0].model]


def used_by(command: str | None, gpus: list[Gpu]) -> list[Gpu]:
    """`infercts bench` compares times, so it keeps to the first card that has room."""
    return sorted(alike(gpus), key=lambda gpu: not gpu.room)[:1] if command == "bench" else gpus


def usual_workers(gpus: list[Gpu]) -> int:
    room = sum(gpu.room for gpu in alike(gpus)) if gpus else _MOST_WORKERS
    return max(1, min(cores(), room, available_memory() // _HOST_BYTES))


@dataclass
class Placement:
    """Workers so far, by host and card, since several --tx may reach the same one."""

    workers: Counter[tuple[str, str]] = field(default_factory=Counter)

    def place(self, host: str, gpus: list[Gpu]) -> Gpu | None:
        """The least busy card with room. Where none has any, the first worker tries the freest."""
        usable = alike(gpus)
        workers = {gpu.id: self.workers[host, gpu.id] for gpu in usable}
        if roomy := [gpu for gpu in usable if workers[gpu.id] < gpu.room]:
            chosen = min(roomy, key=lambda gpu: workers[gpu.id])
        elif any(workers.values()):
            return None
        else:
            chosen = max(usable, key=lambda gpu: gpu.free_bytes or 0)
        self.workers[host, chosen.id] += 1
        return chosen
