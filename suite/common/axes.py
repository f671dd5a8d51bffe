"""An axis is a property of the input on which kernels change their path, split into classes.

Each class is a change to a case. Those of an operation's axes are applied one after another, and
an axis lists its cheapest class first.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from infercts.protocol import Condition

Change = Callable[[Any], Any]
Axis = Mapping[str, Change]  # a class that turns a feature on has that feature's name
Traits = dict[str, str]  # a class for each axis


@dataclass(frozen=True, kw_only=True)
class Crossing:
    """How an operation's axes are crossed. docs/adding-an-operation.md describes each field."""

    rows: int
    main: tuple[str, ...]
    cost: Callable[[Any], float]
    builds: int = 1
    built: tuple[str, ...] = ()
    switched: tuple[str, ...] = ()
    inputs: Change = lambda case: case


class Listed(dict[str, Change]):
    """An axis whose values a scope may list, under the name `scope_field`."""

    def __init__(self, scope_field: str, change_to: Callable[[Any], Change], classes: Axis) -> None:
        super().__init__(classes)
        self.scope_field, self.change_to = scope_field, change_to


def setting(**fields: Any) -> Change:
    return lambda case: case.but(**fields)


def classes(change_to: Callable[[Any], Change], *plain: Any, **named: Any) -> dict[str, Change]:
    """A class for each value. In a name, an underscore stands for a hyphen."""
    labelled = {str(value): value for value in plain}
    labelled |= {name.replace("_", "-"): value for name, value in named.items()}
    return {label: change_to(value) for label, value in labelled.items()}


def values(field: str, *plain: Any, **named: Any) -> dict[str, Change]:
    """A class for each value of one field."""
    return classes(lambda value: setting(**{field: value}), *plain, **named)


def listed(scope_field: str, field: str, *plain: Any, **named: Any) -> Listed:
    return Listed(scope_field, lambda x: setting(**{field: x}), values(field, *plain, **named))


def without(*conditions: Condition) -> Change:
    return lambda case: case.but(off=(*case.off, *conditions))


_NEAR = Condition.HUGE_OFFSETS
STRIDES = {
    "contiguous": without(Condition.STRIDED_IO, _NEAR),
    "strided": without(_NEAR),
    "huge-offsets": without(),
}
REUSE = values("also", first_use=(), reuse=(Condition.REUSE,))
PADDING = {"unpadded": without(Condition.PADDING), "padded": without()}
# For a case with the field `dropped`. The rows of every fifth request get negative slots.
DROPPED_ROWS = PADDING | {
    "dropped-rows": lambda case: case.but(dropped=tuple(range(len(case.requests)))[1:-1:5])
}
# The serving conditions of an operation with a batch of requests and a paged cache.
PAGED = {
    "strides": {
        "contiguous": without(Condition.STRIDED_CACHE, Condition.STRIDED_IO, _NEAR),
        "strided-cache": without(Condition.STRIDED_IO, _NEAR),
        "strided-io": without(Condition.STRIDED_CACHE, _NEAR),
        "huge-offsets": without(),
    },
    "page order": {"in-order": without(Condition.SHUFFLED_PAGES), "shuffled": without()},
    "idle requests": {"none": without(Condition.EMPTY_REQUESTS), "some": without()},
    "padding": PADDING,
    "buffers": REUSE,
}
