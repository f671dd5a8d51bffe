"""A plugin that makes up two cards, and cases that only note when and where they ran."""

import json
import os
import time
from pathlib import Path

import pytest

from infercts.harness.workers import placement

VARIABLE = "CUDA_VISIBLE_DEVICES"
PERF_SECONDS = 2


def gpu(name, workers, model="card"):
    """With room for so many workers, each of 1 GiB."""
    free = placement.LARGEST_CASE_BYTES + int(workers * 2**30)
    return placement.Gpu(name, model, free, {VARIABLE: name})


def pytest_addoption():
    placement.visible_gpus = lambda: [gpu("3", 2.5), gpu("5", 1)]


def pytest_itemcollected(item):
    if "x1]" in item.name:
        item.add_marker(pytest.mark.perf)


def pytest_pyfunc_call(pyfuncitem):
    is_perf, began = bool(pyfuncitem.get_closest_marker("perf")), time.monotonic()
    time.sleep(PERF_SECONDS if is_perf else 0.5)
    with Path("noted").open("a") as file:
        print(json.dumps([os.environ[VARIABLE], began, time.monotonic(), is_perf]), file=file)
    pyfuncitem.user_properties += [("microseconds", 1.5), ("noise_microseconds", float("nan"))]
    return True
