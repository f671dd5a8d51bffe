import math
import re

import pytest

from infercts.harness.session.run import RUN
from suite.families import OPERATIONS, parameter

_CASE_SECONDS = 10  # at most, so that a GPU fault loses little and the operations take turns
_LEAST_LAPS = 2


def _laps_named(config):
    """By the command that reruns a failure."""
    return {int(lap) for case in config.option.case for lap in re.findall(r"-lap-(\d+)]", case)}


def pytest_ignore_collect(config):
    return None if config.option.command == "soak" or _laps_named(config) else True


def pytest_generate_tests(metafunc):
    run = metafunc.config.stash[RUN]
    names = [name for name in OPERATIONS if name in run.backend.scopes]
    count = max(_LEAST_LAPS, math.ceil((run.time_budget or 0) / (_CASE_SECONDS * len(names))))
    parameters = [
        parameter(f"{name}-lap-{lap}", OPERATIONS[name], lap)
        for lap in sorted(_laps_named(metafunc.config)) or range(1, count + 1)
        for name in names
    ]
    metafunc.parametrize(["operation", "lap"], parameters)


@pytest.fixture
def seconds(request, rig):
    """The selected cases share the time equally."""
    budget = rig.setup.time_budget
    return budget / len(request.session.items) if budget else _CASE_SECONDS
