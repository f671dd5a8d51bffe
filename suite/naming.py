"""Parameters with stable names: a case's id is what reruns, waivers and comparisons refer to."""

from collections.abc import Mapping

import pytest

from infercts.targets import all_targets


def named(argument: str, values: Mapping[str, object]) -> pytest.MarkDecorator:
    """Parametrises `argument` over a dict's values, with its keys as ids."""
    return pytest.mark.parametrize(argument, values.values(), ids=values.keys())


def each_target() -> pytest.MarkDecorator:
    """Parametrises `target`. Each case is on that target's list alone."""
    return pytest.mark.parametrize(
        "target",
        [
            pytest.param(target, id=name, marks=getattr(pytest.mark, name))
            for name, target in all_targets().items()
        ],
    )
