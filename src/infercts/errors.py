"""The error for mistakes that a user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. Its message names the cause and is shown without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no `kind`, with the likely one and the whole list."""
    names = sorted(known)
    likely = get_close_matches(name.lower(), names, n=1)
    hint = f" (did you mean {likely[0]!r}?)" if likely else ""
    return f"unknown {kind} {name!r}{hint}; choose from {', '.join(names)}"
