"""Crossings: the rows of each operation's covering array, as cases inside a backend's scope."""

from collections.abc import Iterable, Mapping
from functools import cache, reduce
from itertools import combinations
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from infercts.harness.cases.rig import Rig
from infercts.protocol import SUBJECT_OF
from infercts.results.records import Combinations
from suite.common.axes import Axis, Listed, Traits
from suite.common.case import Context
from suite.common.operation import Operation, check, context_of

SUITE = Path(__file__).parents[1]
WRITE_COMMAND = "python -m suite.common.covering"


class Array(Struct, frozen=True, forbid_unknown_fields=True):
    """A row has one digit for each axis: the place of its class there."""

    axes: dict[str, list[str]] = {}
    rows: list[str] = []
    nightly: list[str] = []

    def traits(self, row: str) -> Traits:
        pairs = zip(self.axes.items(), row, strict=True)
        return {axis: names[int(digit, 36)] for (axis, names), digit in pairs}


def path_of(subject: str) -> Path:
    return SUITE / subject / "crossings.json"


@cache
def arrays_of(subject: str) -> dict[str, Array]:
    path = path_of(subject)
    return json.decode(path.read_bytes(), type=dict[str, Array]) if path.exists() else {}


def array_of(operation: Operation[Any]) -> Array:
    return arrays_of(SUBJECT_OF[operation.name]).get(operation.name, Array())


def composed(
    operation: Operation[Any], traits: Traits, axes: Mapping[str, Axis] | None = None
) -> Any:
    """An axis that `traits` does not name stays as the typical case has it."""
    axes = axes or operation.axes
    changes = (axis[traits[name]] for name, axis in axes.items() if name in traits)
    start = operation.crossing.inputs(operation.typical)
    return reduce(lambda case, change: change(case), changes, start)


class ScopedAxes:
    """An operation's axes, inside one scope.

    A class outside the scope gives way to one inside, and the rest of its row stays. So the rows
    still cover every combination of the classes that remain.
    """

    def __init__(self, operation: Operation[Any], context: Context) -> None:
        self._operation, self._context = operation, context
        self._axes = {name: dict(axis) for name, axis in operation.axes.items()}
        self._inside = {name: list(axis) for name, axis in self._axes.items()}
        self._heirs: dict[tuple[str, str], str] = {}
        # The simplest case first, so that each class is judged beside others that are inside.
        self._plain = self._mended({}, 0)
        for name, axis in operation.axes.items():
            inside = [label for label in axis if self._is_inside(name, label)]
            outside = self._costliest_first(name, [x for x in axis if x not in inside])
            own = self._costliest_first(name, self._only_in_scope(name, axis))[: len(outside)]
            self._heirs |= {(name, x): heir for x, heir in zip(outside, own, strict=False)}
            inside += own
            self._inside[name] = [x for x in inside if x not in operation.only_on] or inside
            self._heirs |= {(name, x): x for x in inside}

    def _is_inside(self, axis: str, label: str) -> bool:
        """Other classes may change to meet a limit on sizes, but not to undo its feature."""
        traits, context = self._plain | {axis: label}, self._context
        features = self.case(traits).settled(context).needs.features
        is_allowed = set(context.scope.without).isdisjoint(features)
        return is_allowed and not self._faults(self._mended(traits, 0, keep=axis))

    def _cost(self, traits: Traits) -> float:
        return self._operation.crossing.cost(self.case(traits).settled(self._context))

    def _costliest_first(self, axis: str, labels: list[str]) -> list[str]:
        return sorted(labels, key=lambda label: -self._cost(self._plain | {axis: label}))

    def _only_in_scope(self, name: str, axis: Axis) -> list[str]:
        """Makes classes of the values that the scope lists and the axis lacks."""
        if not isinstance(axis, Listed):
            return []
        plain = composed(self._operation, self._plain, self._axes)
        known, labels = [change(plain) for change in axis.values()], []
        for value in getattr(self._context.scope, axis.scope_field) or ():
            if (change := axis.change_to(value))(plain) not in known:
                self._axes[name][str(value)] = change
                labels += [str(value)] * self._is_inside(name, str(value))
        return labels

    def _faults(self, traits: Traits) -> int:
        context = self._context
        case = self.case(traits).settled(context)
        unavailable = self._operation.not_applicable(case, context)
        return len(context.scope.leaves_out(case.needs)) + bool(unavailable)

    def _mended(self, traits: Traits, turn: int, keep: str = "") -> Traits:
        """For limits that classes break only together, such as that on all heads."""
        faults = self._faults(traits)
        for axis in _turned([name for name in self._inside if name != keep], turn):
            for label in self._stand_ins(traits, axis, turn) if faults else ():
                if (fewer := self._faults(changed := traits | {axis: label})) < faults:
                    traits, faults = changed, fewer
        return traits

    def narrowed(self, traits: Traits, number: int) -> Traits:
        """An axis with no class inside the scope is left out, and the case settles it."""
        kept = {axis: label for axis, label in traits.items() if self._inside[axis]}
        for axis, label in kept.items():
            kept[axis] = self._heirs.get((axis, label)) or self._stand_ins(kept, axis, number)[0]
        return self._mended(kept, number)

    def _stand_ins(self, traits: Traits, axis: str, turn: int) -> list[str]:
        """The classes take turns to come first, but those that make the case costly come last."""
        labels = _turned(self._inside[axis], turn)
        return sorted(labels, key=lambda label: max(1, self._cost(traits | {axis: label})))

    def case(self, traits: Traits) -> Any:
        return composed(self._operation, traits, self._axes)

    def combinations(self) -> Combinations:
        sizes = {axis: len(labels) for axis, labels in self._inside.items() if labels}
        main = [axis for axis in self._operation.crossing.main if axis in sizes]

        def count(axes: Iterable[str], size: int) -> int:
            return sum(map(prod, combinations([sizes[axis] for axis in axes], size)))

        return Combinations(
            pairs=count(sizes, 2),
            main_triples=count(main, 3),
            triples=count(sizes, 3),
            main_axes=main,
        )

    def is_portable(self, traits: Traits) -> bool:
        return all(label in self._inside[axis] for axis, label in traits.items())


def _turned(items: list[str], turn: int) -> list[str]:
    cut = turn % max(len(items), 1)
    return items[cut:] + items[:cut]


_SCOPED: dict[tuple[str, str, str], ScopedAxes] = {}


def check_crossing(
    rig: Rig, operation: Operation[Any], traits: Traits, number: int, *, large: bool = False
) -> None:
    rig.require(operation.name)
    context = context_of(rig, operation.name)
    key = operation.name, repr(context.scope), f"{rig.setup.backend.name} {context.target.name}"
    if key not in _SCOPED:
        _SCOPED[key] = ScopedAxes(operation, context)
    axes = _SCOPED[key]
    rig.traits = axes.narrowed(traits, number)
    rig.crossed = axes.combinations() if axes.is_portable(rig.traits) else None
    check(rig, operation, axes.case(rig.traits), large=large)
