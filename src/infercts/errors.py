"""The errors for mistakes that a user can mend, and the wording of other errors."""

import re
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


def root_cause(problem: BaseException) -> BaseException:
    while isinstance(problem.__cause__, Exception):
        problem = problem.__cause__
    return problem


def worded(problem: BaseException) -> str:
    """Its type and message. A result is handed to others, so it quotes no kernel's source."""
    message = str(problem)
    if source := getattr(problem, "src", None):  # Triton's CompilationError
        name = re.search(r"def (\w+)", str(source))
        line = getattr(getattr(problem, "node", None), "lineno", "?")
        where = f"in line {line} of {name[1] if name else 'a kernel'}"
        message = f"{where}: {getattr(problem, 'error_message', '')}"
    # A file name that is not UTF-8 leaves characters that no record can hold.
    return f"{type(problem).__name__}: {message}".encode(errors="backslashreplace").decode()
