"""The serving conditions: what engines do to a kernel and unit tests do not."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Traits:
    default: bool  # whether it is on in every case, or only in those that ask for it
    requires: tuple[str, ...] = ()  # earlier conditions, without which it is off too
    excludes: tuple[str, ...] = ()  # earlier conditions, which it turns off
    needs_gpu: bool = False


# These put bytes between a tensor's last element and the end of its memory.
_GAPS = "strided-cache", "strided-io", "odd-strides", "huge-offsets"


class Condition(str, Enum):
    """Cheap conditions come first, since a diagnosis tries to drop the later ones first."""

    SHUFFLED_PAGES = "shuffled-pages", Traits(default=True)
    STRIDED_CACHE = "strided-cache", Traits(default=True)
    STRIDED_IO = "strided-io", Traits(default=True)
    ODD_STRIDES = "odd-strides", Traits(default=False)  # engines seldom have them
    POISON = "poison", Traits(default=True)
    GUARDS = "guards", Traits(default=True)
    CONST_INPUTS = "const-inputs", Traits(default=True)
    DIRTY_SCRATCH = "dirty-scratch", Traits(default=True)
    EMPTY_REQUESTS = "empty-requests", Traits(default=True)
    PADDING = "padding", Traits(default=True)
    HUGE_OFFSETS = "huge-offsets", Traits(default=True)
    REUSE = "reuse", Traits(default=False)  # it doubles the interpreter's work
    GRAPH = "graph", Traits(default=True, needs_gpu=True)
    UNMAPPED_EDGES = "unmapped-edges", Traits(default=False, excludes=_GAPS)
    LATE_WRITER = "late-writer", Traits(default=False, needs_gpu=True)
    SIDE_STREAM = "side-stream", Traits(default=False, needs_gpu=True)
    BUSY_CARD = "busy-card", Traits(default=False, needs_gpu=True)

    _value_: str
    traits: Traits

    def __new__(cls, name: str, *row: Traits) -> "Condition":
        member = str.__new__(cls, name)
        member._value_, (member.traits,) = name, row
        return member


Conditions = frozenset[Condition]
DEFAULT_CONDITIONS = frozenset(condition for condition in Condition if condition.traits.default)


def possible(wanted: Iterable[Condition], *, on_gpu: bool) -> Conditions:
    """Those of the conditions whose requirements are met."""
    kept: set[Condition] = set()
    for condition in sorted(wanted, key=list(Condition).index):
        if kept.issuperset(condition.traits.requires) and on_gpu >= condition.traits.needs_gpu:
            kept = {it for it in kept if it not in condition.traits.excludes} | {condition}
    return frozenset(kept)
