import math

from infercts.harness.session.run import RUN
from suite.families import OPERATIONS, parameter

_CASE_SECONDS = 10  # at most, so that a GPU fault loses little and the operations take turns
_LEAST_LAPS = 2


def pytest_ignore_collect(config):
    return True if config.option.command != "soak" else None


def pytest_generate_tests(metafunc):
    run = metafunc.config.stash[RUN]
    names = [name for name in OPERATIONS if name in run.backend.scopes]
    laps = max(_LEAST_LAPS, math.ceil(run.time_budget / (_CASE_SECONDS * len(names))))
    parameters = [
        parameter(f"{name}-lap-{lap}", OPERATIONS[name], lap)
        for lap in range(1, laps + 1)
        for name in names
    ]
    metafunc.parametrize(["operation", "lap"], parameters)
