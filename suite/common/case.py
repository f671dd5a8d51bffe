"""The description of a case: a small record that can be printed, saved and read back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct, structs

from infercts.harness.cases.isolation import IsolatedBackend
from infercts.protocol import Condition, Needs, Scope
from infercts.protocol.conditions import DEFAULT_CONDITIONS, Conditions
from infercts.targets import Target

Case = TypeVar("Case", bound="ServingCase")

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
# Those that change no input, and only check what a kernel wrote.
CHECKING = frozenset({Condition.GUARDS, Condition.CONST_INPUTS})


@dataclass(frozen=True)
class Context:
    """What a case runs against."""

    backend: IsolatedBackend
    scope: Scope  # of the case's operation
    target: Target

    def hook(self, name: str, *arguments: Any) -> Any:
        """Calls one of the backend's optional functions. None if it has no such function."""
        return getattr(self.backend, name)(*arguments) if hasattr(self.backend, name) else None


class ServingCase(
    Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
    repr_omit_defaults=True,
):
    """The base of every operation's case."""

    off: tuple[Condition, ...] = ()
    also: tuple[Condition, ...] = ()  # conditions beyond the default ones, which it is about
    seed: int = 0  # added to the seed that the case's id gives

    def settled(self: Case, context: Context) -> Case:
        """With each choice that it leaves open made inside the scope."""
        return self

    @property
    def needs(self) -> Needs:
        """What the settled case asks of its operation."""
        raise NotImplementedError

    @property
    def is_large(self) -> bool:
        """Whether the settled case would take Triton's interpreter more than seconds."""
        return False

    def unavailable_on(self, target: Target) -> str | None:
        """Why the case makes no sense on this hardware."""
        return None

    @property
    def conditions(self) -> Conditions:
        return DEFAULT_CONDITIONS.difference(self.off).union(self.also)

    def features(self, uses: Mapping[str, object]) -> list[str]:
        """For `needs`: the names whose values are true, and the conditions that it is about."""
        return [name for name, used in uses.items() if used] + [c.value for c in self.also]

    def but(self: Case, **changes: Any) -> Case:
        return structs.replace(self, **changes)

    def under(self: Case, *conditions: Condition) -> Case:
        """With these serving conditions and no others."""
        off = tuple(c for c in Condition if c.traits.default and c not in conditions)
        return self.but(off=off, also=tuple(c for c in conditions if not c.traits.default))

    def __str__(self) -> str:
        shown = repr(self)
        for condition in Condition:
            shown = shown.replace(repr(condition), repr(condition.value))
        return shown
