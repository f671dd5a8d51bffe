"""The error for mistakes that a user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. Its message names the cause and is shown without a traceback."""


class OptionError(InputError):
    """A mistyped option. No run has begun, so an earlier result stays where it is."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no `kind`, with the likely one and the whole list."""
    names = sorted(known)
    return f"unknown {kind} {name!r}{likely(name, names)}; choose from {', '.join(names)}"


def likely(name: str, known: Iterable[str]) -> str:
    """A hint to add to a message, or nothing."""
    close = get_close_matches(name.lower(), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
