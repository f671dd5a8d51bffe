"""Explains a failure: where it was raised, and which serving conditions it needs."""

import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path

from infercts.errors import root_cause, worded
from infercts.protocol import Condition
from infercts.protocol.conditions import Conditions


def needed_conditions(
    fails: Callable[[Conditions], bool], under: Conditions, likely: Conditions
) -> Conditions:
    """A subset of `under` that still fails, and does not without any one of its members.

    One fault fails many cases for one reason, so the last answer, `likely`, is tried first.
    """
    fails = cache(fails)
    needed = under
    for guess in likely & under, frozenset():
        if guess != under and fails(guess):
            needed = guess
            break
    # Costly conditions come late in the enumeration, and are dropped first.
    while True:
        before = needed
        for condition in reversed(Condition):
            if condition in needed and fails(needed - {condition}):
                needed -= {condition}
        if needed == before:
            return needed


def names(conditions: Conditions) -> list[str]:
    return [condition.value for condition in Condition if condition in conditions]


def explain(needed: Conditions) -> str:
    if not needed:
        return "It also fails with no serving condition on."
    listed = names(needed)
    kind = "condition" if len(listed) == 1 else "conditions"
    return (
        f"It fails only with the serving {kind} {' and '.join(listed)}; "
        f"--without={listed[0]} turns that off."
    )


def describe_error(problem: BaseException) -> str:
    """The exception, and the places in the backend that led to it, without their source."""
    problem = root_cause(problem)
    frames = traceback.extract_tb(problem.__traceback__)
    own = [f for f in frames if not any(p in f.filename for p in ("/harness/", "/triton/"))]
    lines = [f"  {_shortest(frame.filename)}:{frame.lineno} in {frame.name}" for frame in own[-3:]]
    return "\n".join([worded(problem), *lines])


def _shortest(filename: str) -> str:
    """From its package on, so that a failure reads alike on every machine."""
    path = Path(filename)
    names = [str(path.relative_to(root)) for root in sys.path if root and path.is_relative_to(root)]
    return min(names, key=len, default=filename)
