"""An axis is a property of the input on which kernels change their path, split into classes.

Each class is a change to a case. Those of an operation's axes can be applied one after another.
"""

from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import Any

Change = Callable[[Any], Any]
Axis = Mapping[str, Change]  # a class that turns a feature on has that feature's name


def setting(**fields: Any) -> Change:
    return lambda case: case.but(**fields)


def values(field: str, *plain: Any, **named: Any) -> dict[str, Change]:
    """A class for each value of one field. In a name, an underscore stands for a hyphen."""
    labelled = {str(value): value for value in plain}
    labelled |= {name.replace("_", "-"): value for name, value in named.items()}
    return {label: setting(**{field: value}) for label, value in labelled.items()}


def request_counts(*counts: int) -> Axis:
    """The case's requests again and again, each with a little more context."""

    def change(count: int) -> Change:
        def repeat(case: Any) -> Any:
            repeated = enumerate(islice(cycle(case.requests), count))
            return case.but(requests=tuple((new, end + n % 7) for n, (new, end) in repeated))

        return repeat

    return {str(count): change(count) for count in counts}


def longest_contexts(*lengths: int) -> Axis:
    """The first request ends at this many tokens."""

    def change(length: int) -> Change:
        def lengthen(case: Any) -> Any:
            (new, _), *others = case.requests
            return case.but(requests=((new, max(new, length)), *others))

        return lengthen

    return {str(length): change(length) for length in lengths}
