"""The cases of `infercts soak`. Other commands collect one only if --case names it."""

import time
from functools import partial

import pytest
import torch

from infercts.harness.cases.machine import has_triton
from infercts.harness.cases.timing_hazards import other_stream
from suite.common.endurance import endurance_of, shapes_of
from suite.common.operation import check

pytestmark = pytest.mark.advisory

_SIDE, _PRODUCTS, _CROWDS = 4096, 16, 4
_LOAD_SECONDS = 0.02  # about as long as a batch of plain launches takes the host


class Load:
    """Matrix products for heat, and a crowd for bandwidth, on another stream. It is bounded."""

    def __init__(self, device):
        self._matrix = torch.randn(_SIDE, _SIDE, dtype=torch.float16, device=device)
        self._product, self._crowd = torch.empty_like(self._matrix), None
        if has_triton():
            from infercts.harness.cases.neighbours import Crowd

            self._crowd = Crowd(device)
        for _ in range(2):  # the first time, it is built
            torch.cuda.synchronize()
            began = time.perf_counter()
            self._once()
            torch.cuda.synchronize()
        self._times = max(1, round(_LOAD_SECONDS / (time.perf_counter() - began)))

    def _once(self):
        with torch.cuda.stream(other_stream()):
            for _ in range(_PRODUCTS):
                torch.mm(self._matrix, self._matrix, out=self._product)
            for _ in range(_CROWDS if self._crowd else 0):
                self._crowd.launch(self._crowd.slots // 2)

    def __call__(self):
        other_stream().synchronize()  # or a backlog could grow
        for _ in range(self._times):
            self._once()


def test_soak(rig, operation, lap, seconds):
    began, shapes = time.monotonic(), shapes_of(rig, operation)
    load = Load(rig.device) if rig.machine.card else lambda: None
    rig.figures["lap"] = lap
    with endurance_of(rig, operation) as endurance:
        for number, shape in enumerate(shapes, 1):
            run = partial(endurance.until, began + seconds * number / len(shapes), load)
            check(rig, operation, shape, run=run)
