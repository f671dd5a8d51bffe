"""Tells a backend's operations from its helpers, and from operations that it has misspelt."""

import importlib
import inspect
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from infercts.errors import InputError
from infercts.protocol import FAMILIES, OPERATIONS, SUBJECT_OF

_NEARLY = 0.75  # difflib's ratio; that of paged_attn to paged_attention is 0.78


def operations_of(implementation: Any) -> list[str]:
    """A `rope` that cannot take the arguments is a helper, unless its family has other members."""
    found = {op: it for op in OPERATIONS if callable(it := getattr(implementation, op, None))}
    begun = {
        SUBJECT_OF[op]
        for op, function in found.items()
        if not FAMILIES[SUBJECT_OF[op]].has_common_names or _could_be(op, function)
    }
    return [op for op in found if SUBJECT_OF[op] in begun]


def check_spelling(name: str, implementation: Any) -> None:
    """A function that is nearly an operation would otherwise be out of scope, in silence."""
    begun = {SUBJECT_OF[operation] for operation in operations_of(implementation)}
    known = {
        _letters(word): word
        for subject, family in FAMILIES.items()
        if subject in begun or not (begun and family.has_common_names)
        for word in (*family.operations, *family.hooks)
    }
    for attribute in getattr(implementation, "__all__", None) or dir(implementation):
        nearest = get_close_matches(_letters(attribute), known, n=1, cutoff=_NEARLY)
        if attribute.startswith("_") or not nearest:
            continue
        meant = known[nearest[0]]
        value: Any = getattr(implementation, attribute, None)
        if attribute == meant and value is not None and not callable(value):
            raise InputError(
                f"backend {name!r}: `{meant}` is a {type(value).__name__}, not a function"
            )
        if not callable(value) or isinstance(value, type) or hasattr(implementation, meant):
            continue
        verb = meant.partition("_")[0]  # a hook begins with `plan` or `pack`
        if _could_be(meant, value) if meant in OPERATIONS else attribute.startswith(verb):
            raise InputError(
                f"backend {name!r}: `{attribute}` looks like `{meant}`, which it lacks. Rename it; "
                f"or, if it is something else, begin its name with _ or add `{meant} = None`"
            )


def _could_be(name: str, function: Callable[..., Any]) -> bool:
    """Whether it has room for the arguments that the torch backend's function requires."""
    model = getattr(importlib.import_module("infercts.backends.plain"), name)
    required = [it for it in inspect.signature(model).parameters.values() if it.default is it.empty]
    try:
        inspect.signature(function).bind_partial(*required)
    except TypeError:
        return False
    except ValueError:  # native code may have no signature
        pass
    return True


def _letters(name: str) -> str:
    return name.lower().replace("_", "")
