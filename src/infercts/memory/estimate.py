"""What a launch allocates: each buffer on each device, and what it needs beyond them."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory import overhead
from infercts.memory.context import Context, kv_caches, recurrent_state, settle
from infercts.memory.graph.network import compute_buffers
from infercts.memory.launch import HOST, Launch, is_host_buffer
from infercts.memory.model import HOST_ALIGNMENT, Model, Placement
from infercts.memory.projector import Projector
from infercts.memory.units import FLOAT, round_up

Kind = Literal["model", "kv", "rs", "output", "compute", "projector"]
# A search rules launches out cheaply first. Neither rough price is above the exact one.
Detail = Literal["without compute", "one block of each kind", "exact"]
_ROLLING_BACK = (
    "qwen35",
    "qwen35moe",
    "qwen4exp",
    "nemotron_h",
    "nemotron_h_moe",
    "lfm2",
    "lfm2moe",
)


class Files(Struct, frozen=True):
    model: Model
    draft: Model | None = None
    projector: Projector | None = None


class Allocation(Struct, frozen=True):
    kind: Kind
    buffer: str
    size: int
    context: str
    resident: int  # less than `size` for a mapped span, or a table that is read lazily


class Estimate(Struct):
    allocations: list[Allocation]  # in the order that llama.cpp makes them
    runtime: Counter[str]  # for each device
    margin: Counter[str]

    def buffers_on(self, device: str) -> int:
        return sum(a.size for a in self.allocations if a.buffer == device)

    def price_on(self, device: str) -> int:
        return self.buffers_on(device) + self.runtime[device] + self.margin[device]

    @property
    def overhead(self) -> int:
        return self.runtime.total() + self.margin.total()

    @property
    def device_price(self) -> int:
        return sum(map(self.price_on, self.runtime))

    @property
    def host_price(self) -> int:
        return sum(a.resident for a in self.allocations if is_host_buffer(a.buffer))


def estimate(files: Files, launch: Launch, detail: Detail = "exact") -> Estimate:
    model = files.model
    if not model.has_trunk:
        raise model.shape.error("it holds only an MTP head: give it to -md, beside its model")
    if launch.embeddings:  # the server cannot split such a batch
        launch = replace(launch, batch=min(launch.batch, launch.microbatch or launch.batch))
    tally = _Tally(launch, detail)
    placement = tally.add_weights("target", model, model.place(launch, launch.offload))
    per_slot = 1 + launch.draft_depth if set(launch.speculation) - {"none"} else 1
    outputs = launch.batch if launch.embeddings else launch.slots * per_slot
    snapshots = per_slot if launch.mtp and model.shape.architecture in _ROLLING_BACK else 1
    target = settle(model.shape, launch, range(model.shape.trunk), outputs, snapshots)
    tally.add_context("target", model, placement, target)

    if files.draft or launch.mtp:
        draft = files.draft or model
        if files.draft:
            placement = tally.add_weights("draft", draft, draft.place(launch, launch.draft_offload))
        own = replace(
            launch,
            context=target.cells * target.streams,
            cache_k=launch.draft_cache_k,
            cache_v=launch.draft_cache_v,
        )
        context = settle(draft.shape, own, _draft_blocks(draft, launch), launch.slots, snapshots=1)
        tally.add_context("draft", draft, placement, context)
    if files.projector:
        tally.add_projector(files.projector)
    return tally.estimate


def _draft_blocks(draft: Model, launch: Launch) -> range:
    shape = draft.shape
    if launch.mtp and not draft.has_head:
        raise shape.error("it has no MTP head for --spec-type draft-mtp: name one with -md")
    if not launch.mtp and not draft.has_trunk:
        raise shape.error("it holds only an MTP head, which needs --spec-type draft-mtp")
    return range(shape.trunk, shape.blocks) if launch.mtp else range(shape.trunk)


class _Tally:
    def __init__(self, launch: Launch, detail: Detail) -> None:
        self._launch, self._detail = launch, detail
        idle = Counter(dict.fromkeys(launch.devices, overhead.IDLE_RUNTIME))
        self.estimate = Estimate([], idle, Counter())

    def _add(self, kind: Kind, context: str, sizes: Mapping[int, int], host: str = "CPU") -> None:
        for device, size in sorted(sizes.items()):
            if size:
                buffer = self._launch.buffer_on(device, host)
                self.estimate.allocations.append(Allocation(kind, buffer, size, context, size))

    def add_weights(self, name: str, model: Model, placement: Placement) -> Placement:
        launch, allocations = self._launch, self.estimate.allocations
        if launch.mapped:
            for span, used in placement.mapped:
                allocations.append(Allocation("model", "CPU_Mapped", span, name, used))
        self._add("model", name, placement.device_bytes)
        if not launch.mapped:
            size = sum(round_up(weight.size, HOST_ALIGNMENT) for weight in placement.on_host)
            self._add("model", name, {HOST: size}, launch.host_buffer if launch.pinned else "CPU")
        if placement.lazy:
            allocations.append(Allocation("model", "CPU_Mapped", placement.lazy.size, name, 0))
        return placement

    def add_context(self, name: str, model: Model, placement: Placement, context: Context) -> None:
        launch, shape = self._launch, model.shape
        row = model.vocabulary + (shape.embedding if launch.embeddings else 0)
        output_on_host = placement.layer_devices[-1] == HOST
        host = "CPU" if output_on_host else launch.host_buffer
        self._add("output", name, {HOST: FLOAT * row * context.slots}, host)
        devices = placement.layer_devices if launch.cache_on_device else [HOST] * shape.blocks
        full, windowed, indexer = kv_caches(shape, context, devices)
        self._add("kv", name, full)
        self._add("kv", name, windowed)
        self._add("rs", name, recurrent_state(shape, context, devices))
        self._add("kv", name, indexer)
        if self._detail != "without compute":
            self._add_compute(name, model, placement, context)

    def _add_compute(self, name: str, model: Model, placement: Placement, context: Context) -> None:
        launch = self._launch
        is_head = context.blocks[0] >= model.shape.trunk  # which runs one block at a time
        blocks = list(context.blocks[:1] if is_head else context.blocks)
        sample = _one_of_each_kind(model, placement, blocks)
        rough = compute_buffers(model, launch, placement, context, sample)
        sizes = {device: arena.most_live for device, arena in rough.items()}
        staged = max(_largest_on_host(placement, index) for index in sample)
        if self._detail == "exact":
            whole = compute_buffers(model, launch, placement, context, blocks)
            sizes = {device: arena.size for device, arena in whole.items()}
            if staged or not launch.cache_on_device:
                # One token a slot is too few to offload, so the host then does that work itself.
                decode = replace(context, microbatch=context.slots, outputs=context.slots)
                on_host = compute_buffers(model, launch, placement, decode, sample)[HOST]
                sizes[HOST] = max(sizes[HOST], on_host.size)
        on_host_size = sizes.pop(HOST)
        self._add("compute", name, sizes)
        self._add("compute", name, {HOST: on_host_size}, launch.host_buffer)
        for device, size in sizes.items():
            copied = staged if launch.op_offload and device == 0 else 0
            allowed = max(overhead.compute_allowance(rough[device].most_live, copied), size)
            buffer = launch.devices[device]
            self.estimate.runtime[buffer] += overhead.scratch(model, context)
            self.estimate.margin[buffer] += allowed - size + overhead.doubt(model, launch, allowed)

    def add_projector(self, projector: Projector) -> None:
        launch = self._launch
        device = 0 if launch.devices and launch.projector_on_device else HOST
        self._add("projector", "target", {device: projector.weights})
        self._add("projector", "target", {device: projector.compute})
        if device != HOST:
            self._add("projector", "target", {HOST: projector.host_compute})
            self.estimate.margin[launch.devices[0]] += overhead.projector_margin(projector.compute)


def _largest_on_host(placement: Placement, block: int) -> int:
    return max((weight.size for weight in placement.blocks[block].on_host), default=0)


def _one_of_each_kind(model: Model, placement: Placement, blocks: list[int]) -> list[int]:
    kinds: dict[object, int] = {}
    for index in blocks:
        place = placement.layer_devices[index], _largest_on_host(placement, index)
        kind = model.shape.layers[index], len(model.blocks[index]), place
        kinds.setdefault(kind, index)
    return sorted({*kinds.values(), blocks[-1]})
