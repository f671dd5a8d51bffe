"""Stand-ins for a chain's tensors. A call gets them on the device, and its judge on the host."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace

import torch


@dataclass(frozen=True, eq=False)
class Value:
    """A view of a named tensor of the stage. A judge sees it as the step left it."""

    name: str
    initial: torch.Tensor  # the whole tensor's contents before the step
    view: Callable = lambda tensor: tensor

    def map(self, change):
        return replace(self, view=lambda tensor: change(self.view(tensor)))

    def __getitem__(self, index):
        return self.map(lambda tensor: tensor[index])

    def split(self, *widths):
        starts = [sum(widths[:n]) for n in range(len(widths))]
        return [self[..., at : at + width] for at, width in zip(starts, widths, strict=True)]

    def heads(self, count):
        return self.map(lambda rows: rows.unflatten(1, (count, -1)))

    @property
    def before(self):
        return self.view(self.initial)

    @property
    def width(self):
        return self.before.shape[-1]


@dataclass(frozen=True, eq=False)
class Weights:
    """Too large for a guarded tensor. `place` makes them on the device, from the stage."""

    on_host: object
    place: Callable


@dataclass(frozen=True, eq=False)
class Derived:
    """For a judge alone: what a tensor held before a later call overwrote it."""

    compute: Callable
    arguments: tuple


def resolved(thing, find, kind=Value | Weights | Derived):
    """With each stand-in replaced, inside lists and records too."""
    if isinstance(thing, kind):
        return find(thing)
    if isinstance(thing, list | tuple):
        return type(thing)(resolved(part, find, kind) for part in thing)
    if isinstance(thing, dict):
        return {name: resolved(part, find, kind) for name, part in thing.items()}
    if is_dataclass(thing):
        return replace(thing, **resolved(vars(thing), find, kind))
    return thing
