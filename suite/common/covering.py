"""Writes the covering arrays: `python -m suite.common.covering [OPERATION...]`.

Rows that share a few kernel builds are spread to hold as many triples of classes as they can.
Then covertable adds whatever rows it takes to hold every pair, and every triple of the main axes.
The arrays are stored, so no run depends on this search or on a library's version.
"""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, cycle, islice, permutations
from typing import Any

import numpy as np
from covertable.main import Controller
from msgspec import json

from infercts.protocol import SUBJECT_OF
from suite.common.axes import Traits
from suite.common.crossings import Array, arrays_of, composed, path_of
from suite.common.operation import Operation
from suite.families import OPERATIONS

Choices = dict[str, list[str]]  # the classes that a row may have, on each axis

_MAIN_WORTH, _PAIR_WORTH = 25, 100  # beside a triple of any axes
_AGAIN = 0.15  # what is left of a combination's worth, each time that a row holds it
_SWEEPS, _NIGHTLY_FACTOR = 4, 2
# A row may cost 1. Those that complete the array take as little more as they can.
_COMPLETING_COSTS = (1, 3, 10, 30)


class Spread:
    """Picks rows one class at a time, by the worth of the combinations that each would add."""

    def __init__(self, axes: Choices, main: Sequence[str], cost: Callable[[Traits], float]) -> None:
        self._cost, self._random = cost, random.Random(0)
        labels = [(axis, label) for axis in axes for label in axes[axis]]
        self._place = {label: place for place, label in enumerate(labels)}
        is_main = np.array([axis in main for axis, _ in labels], dtype=float)
        self._triples = 1 + _MAIN_WORTH * np.einsum("i,j,k", is_main, is_main, is_main)
        self._pairs = np.full((len(labels),) * 2, float(_PAIR_WORTH))
        self._three = np.array([*permutations(range(len(axes)), 3)], dtype=int).reshape(-1, 3).T
        self._two = np.triu_indices(len(axes) - 1, 1)

    def count(self, row: Traits, times: int = 1) -> None:
        places = np.array([self._place[label] for label in row.items()])
        self._triples[tuple(places[self._three])] *= _AGAIN**times
        self._pairs[np.ix_(places, places)] *= _AGAIN**times

    def rows(self, choices: Sequence[Choices]) -> list[Traits]:
        """One for each of the choices. Later sweeps improve each row in view of all the others."""
        rows = [{axis: labels[0] for axis, labels in choice.items()} for choice in choices]
        for sweep in range(_SWEEPS):
            for number, choice in enumerate(choices):
                if sweep:
                    self.count(rows[number], -1)
                rows[number] = self._improved(self._improved(rows[number], choice), choice)
                self.count(rows[number])
        return rows

    def _improved(self, row: Traits, choice: Choices) -> Traits:
        most = max(1, self._cost(row))
        for axis in self._random.sample(list(choice), len(choice)):
            own = np.array([self._place[axis, label] for label in choice[axis]])[:, None]
            rest = np.array([self._place[label] for label in row.items() if label[0] != axis])
            worth = self._triples[own, rest[self._two[0]], rest[self._two[1]]].sum(1)
            worth += self._pairs[own, rest].sum(1)
            options = (row | {axis: choice[axis][n]} for n in np.argsort(-worth, kind="stable"))
            row = next(option for option in options if self._cost(option) <= most)
        return row


class Planner:
    def __init__(self, operation: Operation[Any]) -> None:
        self._operation, self._crossing = operation, operation.crossing
        self._axes = {
            name: [label for label in axis if label not in operation.only_on]
            for name, axis in operation.axes.items()
        }
        self._cost_of = cache(lambda row: self._crossing.cost(composed(operation, dict(row))))

    def _cost(self, row: Traits) -> float:
        """With the first class of each axis that the row leaves open."""
        return self._cost_of(tuple((x, row.get(x, names[0])) for x, names in self._axes.items()))

    def array(self) -> Array:
        crossing = self._crossing
        spread = Spread(self._axes, crossing.main, self._cost)
        rows = spread.rows(list(islice(cycle(self._builds()), crossing.rows)))
        for most_cost in _COMPLETING_COSTS:
            for row in self._completed(rows, most_cost)[len(rows) :]:
                spread.count(row)
                rows.append(row)
        nightly = spread.rows([self._axes] * _NIGHTLY_FACTOR * crossing.rows)
        rows += list(self._for_one_target(rows))
        axes = {name: list(axis) for name, axis in self._operation.axes.items()}

        def digits(row: Traits) -> str:
            return "".join(np.base_repr(axes[x].index(row[x]), 36) for x in axes)

        return Array(axes, *(list(dict.fromkeys(map(digits, x))) for x in (rows, nightly)))

    def _builds(self) -> list[Choices]:
        """Each fixes the axes that a kernel is compiled for. A switched one is only off or on."""
        crossing, axes = self._crossing, self._axes
        fixed = {name: axes[name] for name in crossing.built}
        fixed |= {name: axes[name][:2] for name in crossing.switched}
        if not fixed:
            return [axes]
        builds = Spread(fixed, crossing.main, self._cost).rows([fixed] * crossing.builds)

        def choices(axis: str, label: str) -> list[str]:
            is_on = axis in crossing.switched and label != axes[axis][0]
            return axes[axis][1:] if is_on else [label]

        return [axes | {x: choices(x, label) for x, label in build.items()} for build in builds]

    def _completed(self, rows: list[Traits], most_cost: float) -> list[Traits]:
        def is_affordable(row: Traits) -> bool | None:
            """Never True, after which covertable would add classes without asking again."""
            return None if self._cost(row) <= most_cost or row in rows else False

        completed: list[Traits] = Controller(
            self._axes,
            sub_models=[{"fields": list(self._crossing.main), "strength": 3}],
            presets=rows,
            constraints=[{"operator": "fn", "requires": [], "evaluate": is_affordable}],
        ).make()
        return [{axis: row[axis] for axis in self._axes} for row in completed]

    def _for_one_target(self, rows: list[Traits]) -> Iterator[Traits]:
        """Some of the rows again, with a class that only one target requires, to cross that too."""
        for label in self._operation.only_on:
            (own,) = (name for name, axis in self._operation.axes.items() if label in axis)
            main = [axis for axis in self._crossing.main if axis != own]
            seen: set[tuple[Any, ...]] = set()
            for row in (row | {own: label} for row in rows):
                held = {*row.items(), *combinations([(x, row[x]) for x in main], 2)}
                if not held <= seen:
                    seen |= held
                    yield row


def write(names: Sequence[str]) -> None:
    for name in names:
        subject, array = SUBJECT_OF[name], Planner(OPERATIONS[name]).array()
        arrays_of(subject)[name] = array
        path_of(subject).write_bytes(json.format(json.encode(arrays_of(subject)), indent=1) + b"\n")
        print(f"{name}: {len(array.rows)} crossings, and {len(array.nightly)} more each night")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - OPERATIONS.keys():
        sys.exit(f"there is no operation {unknown.pop()!r}; there are {', '.join(OPERATIONS)}")
    write(sys.argv[1:] or list(OPERATIONS))
