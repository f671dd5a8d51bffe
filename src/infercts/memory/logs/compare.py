"""Sets a load's logged buffers beside estimated ones."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.context import CELL_STEP, Context, kv_caches, recurrent_state
from infercts.memory.estimate import Estimate
from infercts.memory.launch import HOST, Launch, is_host_buffer
from infercts.memory.logs.records import Load, LoggedContext, LoggedModel
from infercts.memory.shape import Shape
from infercts.memory.units import CACHE_TYPES, MIB, round_up

ALL_DEVICES = "all"
_EARLY_CELL_STEP = 32


class Row(Struct):
    context: str
    kind: str
    buffer: str
    logged: float = 0.0  # MiB, less any difference that the fixture names
    estimated: float = 0.0


def logged_devices(load: Load) -> tuple[str, ...]:
    names = [buffer.buffer for buffer in load.buffers] + (
        [load.failed.buffer] if load.failed else []
    )
    devices = {device_of(name) for name in names if not is_host_buffer(name)}
    return tuple(sorted(devices, key=lambda name: (len(name), name)))


def device_of(buffer: str) -> str:
    return buffer if is_host_buffer(buffer) else buffer.partition("_")[0]


def on_logged_devices(launch: Launch, load: Load) -> Launch:
    """The flags seldom say which backend ran, or on how many cards."""
    devices = logged_devices(load)
    if len(devices) == len(launch.devices):
        return replace(launch, devices=devices)
    if set(devices) < set(launch.devices) and load.outcome != "loaded":
        return launch
    free = tuple(float(load.free_mib.get(device, 0)) for device in devices)
    return replace(launch, devices=devices, split=free if all(free) else ())


def beside_estimate(load: Load, estimate: Estimate) -> list[Row]:
    """One row for each context, kind and buffer."""
    rows: dict[tuple[str, str, str], Row] = {}
    for allocation in estimate.allocations:
        key = allocation.context, allocation.kind, allocation.buffer
        rows.setdefault(key, Row(*key)).estimated += allocation.size / MIB
    for buffer in load.buffers:
        key = buffer.context, buffer.kind, device_of(buffer.buffer)
        rows.setdefault(key, Row(*key)).logged += buffer.mib
    return _less_differences(load, rows.values())


def beside_printed_shapes(load: Load) -> list[Row]:
    """KV and recurrent state over all devices. Raises InputError if the log prints too little."""
    if load.program == "ik_llama.cpp":
        raise InputError("ik_llama.cpp lays its caches out in its own way")
    logged: dict[tuple[str, str], float] = defaultdict(float)
    for buffer in load.buffers:
        logged[buffer.context, buffer.kind] += buffer.mib
    rows = []
    for settings in load.contexts:
        name = settings.context
        refused = (load.failed.context, load.failed.kind) if load.failed else None
        if not logged[name, "compute"] and refused != (name, "compute"):
            continue  # it may not have got as far as its caches
        is_draft = name == "draft"
        shape = _shape((load.draft if is_draft else None) or load.model, settings)
        if logged[name, "rs"] and not shape.conv_state + shape.scan_state:
            raise shape.error("it gives no sizes for the recurrent state")
        if shape.compressing or any(layer.indexed and shape.latent for layer in shape.layers):
            raise shape.error("it does not say which layers have which cache")
        is_head = is_draft and shape.trunk < shape.blocks
        context = _context(shape, settings, is_head)
        devices = [HOST] * shape.blocks
        kv = sum(cache.total() for cache in kv_caches(shape, context, devices)) / MIB
        state = recurrent_state(shape, context, devices).total() / MIB
        rows.append(Row(name, "kv", ALL_DEVICES, logged[name, "kv"], kv))
        rows.append(Row(name, "rs", ALL_DEVICES, logged[name, "rs"], state))
    return _less_differences(load, rows)


def _less_differences(load: Load, rows: Iterable[Row]) -> list[Row]:
    rows = list(rows)
    for difference in load.differences:
        alike = [r for r in rows if (r.context, r.kind) == (difference.context, difference.kind)]
        if alike:
            max(alike, key=lambda row: row.logged).logged -= difference.mib
    return rows


def _shape(model: LoggedModel, settings: LoggedContext) -> Shape:
    metadata: dict[str, Any] = dict(model.shape)
    if settings.type_v:  # early builds cached V for MLA too
        metadata.pop("attention.key_length_mla", None)
    return Shape("the log", model.architecture or "?", metadata)


def _context(shape: Shape, settings: LoggedContext, is_head: bool) -> Context:
    """Builds pad and divide the context differently, so the printed sizes are taken as given."""
    if not settings.n_ctx:
        raise shape.error("it gives no n_ctx")
    cache_k = settings.type_k or "f16"
    cache_v = settings.type_v or cache_k
    if strange := {cache_k, cache_v} - set(CACHE_TYPES):
        raise InputError(f"the cache type {strange.pop()} is not one of llama.cpp's own")
    slots = settings.n_seq_max or 1
    streams = slots if settings.kv_unified is False else 1  # early builds had only the one
    cells = settings.n_ctx // streams
    is_early = settings.n_ctx_seq is None and settings.flash_attn == "disabled"
    wanted = shape.window * (slots // streams) + (settings.n_ubatch or 0)
    windowed = round_up(wanted, _EARLY_CELL_STEP if is_early else CELL_STEP)
    return Context(
        blocks=range(shape.trunk, shape.blocks) if is_head else range(shape.trunk),
        cells=cells,
        window_cells=min(windowed, cells) if settings.swa_full is False else cells,
        streams=streams,
        slots=slots,
        cache_k=cache_k,
        cache_v=cache_v,
        flash_attention=settings.flash_attn != "disabled",
        snapshots=1 + (settings.n_rs_seq or 0),
    )
