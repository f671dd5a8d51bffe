"""Replays a recorded load: prices as much of it as its fixture allows, beside what was logged."""

from collections import Counter
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.estimate import Estimate, Files, estimate
from infercts.memory.flags import as_server_reads, read_flags
from infercts.memory.launch import is_host_buffer
from infercts.memory.logs.compare import (
    Row,
    beside_estimate,
    beside_printed_shapes,
    logged_devices,
    on_logged_devices,
)
from infercts.memory.logs.fixtures import fixtures_in, read_fixture, stored_header
from infercts.memory.logs.records import Buffer, Load, LoggedModel
from infercts.memory.model import Model
from infercts.memory.overhead import RECORDED_BUILD
from suite.memory.models import FIXTURES, HEADER_FOLDERS

RECORDINGS = FIXTURES / "allocator"
H100 = RECORDINGS / "h100"
CARD = "CUDA0"
_CACHES = ("kv", "rs", "output")

_model_of = cache(Model)


class Replay(Struct):
    load: Load
    rows: list[Row]  # none if nothing could be priced
    whole: Estimate | None = None  # where the launch is one that is modelled in full
    refusal: str | None = None  # the estimator's, of the launch's flags
    obstacle: str = "it ends before its caches"  # why there are no rows

    def device_totals(self):
        """Logged and estimated MiB. A launch with no device has only the host to count."""
        rows = [row for row in self.rows if not is_host_buffer(row.buffer)] or self.rows
        return sum(row.logged for row in rows), sum(row.estimated for row in rows)


@cache
def replayed(path):
    return [_replay(load, (path.parent, *HEADER_FOLDERS)) for load in read_fixture(path).loads]


def h100_set(outcome):
    replays = {path.stem: replayed(path)[0] for path in fixtures_in(H100)}
    return {name: replay for name, replay in replays.items() if replay.load.outcome == outcome}


def _replay(load, folders):
    launch = _launch(load)
    if not launch or not (files := _files(load, launch, folders)):
        try:
            return Replay(load, beside_printed_shapes(load))
        except InputError as problem:
            return Replay(load, [], obstacle=str(problem))
    try:
        found = estimate(files, launch)
    except InputError as problem:
        return Replay(load, [], refusal=str(problem))
    rows = [row for row in _as_far_as_logged(load, found) if row.kind != "projector"]
    if logged_devices(load) != (CARD,):
        return Replay(load, _over_all_devices(rows))
    if (load.build or 0) < RECORDED_BUILD or launch.projector_file:
        return Replay(load, [row for row in rows if row.kind != "compute"])
    return Replay(load, rows, found)


def _launch(load):
    """None unless the flags say all: --fit may have changed what they leave unset."""
    if load.args is None or load.program != "llama.cpp":
        return None
    flags = as_server_reads(load.args)
    launch, warnings = read_flags([word for flag in flags for word in flag.words])
    is_pinned = any(flag.setting == "fit" for flag in flags)
    return on_logged_devices(launch, load) if is_pinned and not warnings else None


def _files(load, launch, folders):
    wanted = [load.model]
    if launch.draft_file:
        wanted.append(load.draft or LoggedModel(file=launch.draft_file))
    headers = [stored_header(model, folders) for model in wanted]
    return Files(*map(_model_of, headers)) if all(headers) else None


def _as_far_as_logged(load, found):
    """A load that stopped early is compared up to the buffer that it was refused."""
    if load.outcome == "loaded":
        return beside_estimate(load, found)
    buffers, failed = list(load.buffers), load.failed
    if failed and failed.mib is not None:
        buffers.append(Buffer(failed.kind, failed.buffer, failed.mib, failed.context))
    left = Counter((buffer.context, buffer.kind, buffer.buffer) for buffer in buffers)
    reached = []
    for allocation in found.allocations:
        if left[key := (allocation.context, allocation.kind, allocation.buffer)]:
            left[key] -= 1
            reached.append(allocation)
    return beside_estimate(replace(load, buffers=buffers), replace(found, allocations=reached))


def _over_all_devices(rows):
    """Other backends repack weights and build other graphs, but size their caches alike."""
    sums = {}
    for row in rows:
        if row.kind in _CACHES:
            merged = sums.setdefault((row.context, row.kind), Row(row.context, row.kind, "all"))
            merged.logged += row.logged
            merged.estimated += row.estimated
    return list(sums.values())
