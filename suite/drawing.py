"""Seeded draws that are the same on every machine, and choices that stay inside a scope."""

import random

import torch
from msgspec import Struct, structs

from infercts.protocol import Condition
from infercts.protocol.conditions import DEFAULT_CONDITIONS

DTYPES = ("bfloat16", "float16")
# Turned off together: a contiguous pool reaches huge offsets only by being huge, which is slow.
CONTIGUOUS = (Condition.STRIDED_CACHE, Condition.STRIDED_IO, Condition.HUGE_OFFSETS)
# What a unit test does: every condition is off that changes the inputs.
PLAIN = (
    *CONTIGUOUS,
    Condition.SHUFFLED_PAGES,
    Condition.POISON,
    Condition.DIRTY_SCRATCH,
    Condition.EMPTY_REQUESTS,
    Condition.PADDING,
)


class Draws:
    """Float64 on the CPU: torch's other normal generators vary with the hardware."""

    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)
        self.python = random.Random(seed)

    def normal(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self._generator)

    def uniform(self, low, high, *shape):
        unit = torch.rand(shape, dtype=torch.float64, generator=self._generator)
        return low + (high - low) * unit

    def bytes(self, low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, generator=self._generator)

    def permutation(self, count):
        return self.uniform(0, 1, count).argsort()


class ServingCase(Struct, frozen=True, kw_only=True, repr_omit_defaults=True, omit_defaults=True):
    """What every case says about its serving conditions."""

    off: tuple[Condition, ...] = ()
    also: tuple[Condition, ...] = ()  # conditions beyond the default ones, which it is about
    seed: int = 0  # added to the seed that the case's name gives

    @property
    def conditions(self):
        return DEFAULT_CONDITIONS.difference(self.off).union(self.also)

    def but(self, **changes):
        return structs.replace(self, **changes)

    def __str__(self):
        shown = repr(self)
        for condition in Condition:
            shown = shown.replace(repr(condition), repr(condition.value))
        return shown


def draw_serving(choose, scope):
    """The fields of a ServingCase. Kernels have fast paths for plain input, so some draws are."""
    alone = (Condition.POISON,), (Condition.EMPTY_REQUESTS, Condition.PADDING)
    rare = [c for c in (Condition.REUSE, Condition.ODD_STRIDES) if c.value not in scope.without]
    return {
        "off": choose([(), (), (), CONTIGUOUS, PLAIN, *alone]),
        "also": choose([(), (), (), *((condition,) for condition in rare)]),
        "seed": choose(range(1000)),
    }


def inside(options, allowed):
    """The options that a scope allows; or, if it allows none of them, what it does allow."""
    if allowed is None:
        return list(options)
    return [option for option in options if option in allowed] or list(allowed)


def outside(scope, features, **values):
    """Whatever the scope leaves out, of these features and these values of its fields."""
    missing = [feature for feature in features if feature in scope.without]
    for field, value in values.items():
        allowed = getattr(scope, field)
        if allowed is not None and value not in allowed:
            missing.append(f"{field.removesuffix('s').replace('_', ' ')} {value}")
    return missing
