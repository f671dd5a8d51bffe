"""Makes an operation's drawn cases: seeded ones, and properties that Hypothesis explores.

A family assigns each to a name in one of its test modules, which gives the cases their ids.
"""

import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any

import pytest

from infercts.harness.cases.explore import Property, explore
from infercts.harness.cases.rig import Rig
from suite.common.case import Case
from suite.common.operation import Operation, check
from suite.naming import named

Test = Callable[..., None]


def seeded_test(operation: Operation[Any], count: int) -> Test:
    @pytest.mark.drawn
    @pytest.mark.parametrize("draw", range(count))
    def test(rig: Rig, draw: int) -> None:
        check_drawn(rig, operation)

    return test


def check_drawn(
    rig: Rig, operation: Operation[Any], *, large: bool = False, **options: Any
) -> None:
    """One case from the rig's seed. `options` go to the operation's `draw`."""
    case = operation.drawn(rig, random.Random(rig.seed).choice, **options)
    check(rig, operation, case, large=large)


def matches_the_oracle(operation: Operation[Case]) -> Property[Case]:
    def check_case(rig: Rig, case: Case) -> None:
        check(rig, operation, case)

    return Property(type(operation.typical), operation.drawn, check_case)


def property_test(given: Property[Any] | Mapping[str, Property[Any]]) -> Test:
    """Several properties become the parameters of one test."""

    def single(rig: Rig) -> None:
        explore(rig, by_suffix[""])

    def several(rig: Rig, prop: Property[Any]) -> None:
        explore(rig, prop)

    test: Test
    if isinstance(given, Property):
        test, by_suffix = single, {"": given}
    else:
        test, by_suffix = named("prop", given)(several), {f"[{x}]": given[x] for x in given}
    vars(test)["properties"] = by_suffix
    return pytest.mark.drawn(test)


def properties_in(path: str) -> dict[str, Property[Any]]:
    """Those of a test module, by case id, whether or not this run has collected it."""
    module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
    return {
        f"{path}::{name}{suffix}": prop
        for name, test in vars(module).items()
        if name.startswith("test_")
        for suffix, prop in getattr(test, "properties", {}).items()
    }
