"""The crossings of every operation: the rows of its covering array."""

from collections.abc import Iterator
from typing import Any

import pytest

from infercts.harness.cases.rig import Rig
from suite.common.axes import Traits
from suite.common.crossings import array_of, check_crossing
from suite.common.operation import Operation
from suite.families import OPERATIONS, parameter

pytestmark = pytest.mark.slow

_INTERPRETED = 8  # one crossing in so many runs under Triton's interpreter


def _crossings(*, nightly: bool) -> Iterator[Any]:
    for name, operation in OPERATIONS.items():
        array = array_of(operation)
        for number, row in enumerate(array.rows):
            traits = array.traits(row)
            lists = [operation.only_on[x] for x in traits.values() if x in operation.only_on]
            yield parameter(f"{name}-{number:03}", operation, (traits, number), *lists)
        for number, row in enumerate(array.nightly if nightly else ()):
            crossing = array.traits(row), number
            yield parameter(f"{name}-nightly-{number:03}", operation, crossing, "unpinned")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A nightly crossing is also collected when it is asked for by its id."""
    option, paths = metafunc.config.option, metafunc.config.args
    is_named = any("-nightly-" in word for word in (*option.case, *paths))
    nightly = is_named or getattr(option, "hypothesis_profile", None) == "nightly"
    metafunc.parametrize(("operation", "crossing"), list(_crossings(nightly=nightly)))


def test_crossing(rig: Rig, operation: Operation[Any], crossing: tuple[Traits, int]) -> None:
    traits, number = crossing
    check_crossing(rig, operation, traits, number, large=number % _INTERPRETED > 0)
