"""A plugin for a made-up machine, which gives each backend a time and notes what runs when."""

import json
import time
from pathlib import Path

import pytest

from suite.perf import ceilings, timing


def _note(what):
    with Path("noted").open("a") as file:
        print(json.dumps(what), file=file)


def pytest_configure(config):
    microseconds = 8 if config.option.backend == "torch" else 12
    timing.time_launches = lambda *_, **__: timing.Timing(microseconds, 0)
    ceilings._launch_and_read = lambda: _note("ceilings") or (2, 3)
    ceilings._teraflops = lambda _: 1000


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    is_timed = bool(item.get_closest_marker("perf"))
    if not is_timed and item.config.option.backend != "torch":
        time.sleep(1)  # a slow build
    _note("timed" if is_timed else "checked")
    try:
        return (yield)
    finally:
        _note("ended")
