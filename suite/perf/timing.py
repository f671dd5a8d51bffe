"""Times launches on the card: in a graph, each on inputs of its own, with cold caches."""

import time
from functools import cache
from statistics import median, quantiles
from typing import NamedTuple

import torch

_FLUSH_BYTES = 2**29  # twice the largest last-level cache of any target
_WARM_UPS, _REPLAYS = 3, 15
_SETTLING_SECONDS = 0.2
_LAUNCHES_OF_A_USED_STREAM = 1000
_LEAST_REPLAYS, _ENOUGH_SECONDS = 4, 0.5  # for slow launches, of which the first warms up


class Timing(NamedTuple):
    microseconds: float  # of one launch: the median of the replays
    noise: float  # their interquartile range


_side_stream = cache(torch.cuda.Stream)


def _use_two_streams():
    """Puts the card in the state that it might otherwise reach between two timings.

    Once a process has launched enough on two streams, each short kernel of a graph takes about
    0.3 µs longer, until another process has used the card. Four captures are enough, since torch
    captures on a stream of its own. See https://github.com/pytorch/pytorch/issues/161104.
    """
    value = torch.ones(1, device="cuda")
    for stream in torch.cuda.current_stream(), _side_stream():
        with torch.cuda.stream(stream):
            for _ in range(_LAUNCHES_OF_A_USED_STREAM):
                value.neg_()
        torch.cuda.synchronize()


def _settle(flush):
    """Outlasts what earlier work left behind, under a light load, since an idle card slows down.

    On an H100, the clock stays up to 20% low for 0.1 s after heavy matrix work. Memory is as much
    slower just after gigabytes are freed, and a graph's capture frees all that torch had cached.
    """
    began = time.perf_counter()
    while time.perf_counter() - began < _SETTLING_SECONDS:
        flush.sum().item()


def time_launches(launches, *, captured=True):
    """Each launch must have run once, so that nothing is built while it is timed."""

    def replay():
        return [launch() for launch in launches]

    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            _kept = replay()  # so that no two launches share an output that they allocate
        replay = graph.replay
    flush, times = torch.ones(_FLUSH_BYTES // 4, device="cuda"), []
    _settle(flush)
    _use_two_streams()
    enough = time.perf_counter() + _ENOUGH_SECONDS
    while len(times) < (_WARM_UPS + _REPLAYS if time.perf_counter() < enough else _LEAST_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # which also keeps the card busy until the replay is queued
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(launches))
    counted = times[min(_WARM_UPS, len(times) // _LEAST_REPLAYS) :]
    low, _, high = quantiles(counted)
    return Timing(median(counted), high - low)
