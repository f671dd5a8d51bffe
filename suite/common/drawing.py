"""Seeded draws that are the same on every machine, and choices that stay inside a scope."""

import random
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from infercts.harness.cases.explore import Chooser
from infercts.protocol import Condition, Scope
from suite.common.case import CONTIGUOUS, PLAIN

Option = TypeVar("Option")
DTYPES = ("bfloat16", "float16")
# Added to a seed, it changes the tensors that are drawn, and no choice that `Draws.python` makes.
REDRAW = 2**40
_FAR_SEED = 1_000_003


class Draws:
    """Float64 on the CPU: torch's other normal generators vary with the hardware."""

    def __init__(self, seed: int) -> None:
        draw = round(seed / REDRAW)
        seed -= draw * REDRAW
        self._generator = torch.Generator().manual_seed(seed + draw * _FAR_SEED)
        self.python = random.Random(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=self._generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        unit = torch.rand(shape, dtype=torch.float64, generator=self._generator)
        return low + (high - low) * unit

    def bytes(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return self.uniform(0, 1, count).argsort()


def draw_serving(choose: Chooser, scope: Scope) -> dict[str, Any]:
    """The fields of a ServingCase. Kernels have fast paths for plain input, so some draws are."""
    alone = (Condition.POISON,), (Condition.EMPTY_REQUESTS, Condition.PADDING)
    # A longer list would change the inputs of every seeded case.
    rare = [c for c in (Condition.REUSE, Condition.ODD_STRIDES) if c.value not in scope.without]
    return {
        "off": choose([(), (), (), CONTIGUOUS, PLAIN, *alone]),
        "also": choose([(), (), (), *((condition,) for condition in rare)]),
        "seed": choose(range(1000)),
    }


def inside(options: Iterable[Option], allowed: Collection[Option] | None) -> list[Option]:
    """The options that a scope allows; or, if it allows none of them, what it does allow."""
    if allowed is None:
        return list(options)
    return [option for option in options if option in allowed] or list(allowed)
