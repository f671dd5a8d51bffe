"""What a launch allocates: each buffer on each device, and what it needs beyond them."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory import overhead
from infercts.memory.context import Context, kv_caches, recurrent_state, settle
from infercts.memory.graph.network import compute_buffers
from infercts.memory.growth import Growth
from infercts.memory.launch import HOST, Launch, backend_of, is_host_buffer
from infercts.memory.model import HOST_ALIGNMENT, Model, Placement
from infercts.memory.projector import Projector
from infercts.memory.units import FLOAT, MIB, round_up

Kind = Literal["model", "kv", "rs", "output", "compute", "projector", "moe_cache"]
# A search rules launches out cheaply first. Neither rough price is above the exact one.
Detail = Literal["without compute", "one block of each kind", "exact"]
# These keep a copy of their recurrent state for each token that a draft model proposes.
_ROLLING_BACK = """
    bailingmoe3 clover_moe deepseek4 deepseek41 glm5-next inkling2 inkling2_loop kimi-k3 kimi-k31
    lfm2 lfm2moe lfm3 nemotron_h nemotron_h_moe qwen35 qwen35moe qwen4exp
"""
_BLOCK_DRAFTS = {"draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"}
_ROLLING_DRAFTS = {"draft-mtp", "draft-eagle3", *_BLOCK_DRAFTS}
_MAPPED_WHEN_INTEGRATED = ("MTL", "Metal", "SYCL", "RPC")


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
    growth: Growth = Growth()  # of the host's memory, after the load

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

    @property
    def host_peak(self) -> int:
        return self.host_price + self.growth.total


def settled(files: Files, launch: Launch) -> Launch:
    """With what llama-server infers from the files and the devices, where no flag decides it."""
    changes: dict[str, object] = {}
    if launch.embeddings:  # the server cannot split such a batch
        changes["batch"] = min(launch.batch, launch.microbatch or launch.batch)
    if launch.fit and not launch.context:
        changes["context"] = files.model.shape.trained_context * launch.streams
    if files.draft and not launch.speculation:
        if files.draft.shape.architecture == "dflash":
            changes["speculation"] = ("draft-dflash",)
        elif files.draft.has_head:
            changes["speculation"] = ("draft-mtp",)
    can_map = not launch.integrated or all(
        backend_of(device) in _MAPPED_WHEN_INTEGRATED for device in launch.devices
    )
    changes["mapped"] = mapped = can_map if launch.mapped is None else launch.mapped
    if launch.lazy == "auto" and not mapped and not can_map:
        changes["lazy"] = "off"
    return replace(launch, **changes)


def estimate(files: Files, launch: Launch, detail: Detail = "exact") -> Estimate:
    """The launch as it stands, which is what --fit leaves of it where everything fits."""
    model, launch = files.model, settled(files, launch)
    if not model.has_trunk:
        raise model.shape.error("it holds only an MTP head: give it to -md, beside its model")
    found = Estimate([], Counter(), Counter())
    tally = _Tally(found, launch, detail)
    placement = tally.add_weights("target", model, model.place(launch, launch.offload))
    target = _target_context(model, launch)
    tally.add_context("target", model, placement, target)
    tally.add_expert_cache(model, placement)
    contexts = [(model.shape, target)]

    if files.draft or launch.mtp:
        draft, own = files.draft or model, _draft_launch(files, launch, target)
        drafting = _Tally(found, own, detail)
        if files.draft:
            placement = drafting.add_weights("draft", draft, draft.place(own, own.draft_offload))
        per_slot = 1 + launch.draft_depth if _BLOCK_DRAFTS & set(launch.speculation) else 1
        context = settle(draft.shape, own, _draft_blocks(draft, launch), own.slots * per_slot, 1)
        drafting.add_context("draft", draft, placement, context)
        contexts.append((draft.shape, context))
    if files.projector:
        tally.add_projector(files.projector)
    found.growth = Growth.of(launch, contexts)
    return found


def _target_context(model: Model, launch: Launch) -> Context:
    has_drafts = any(kind.startswith("draft-") for kind in launch.speculation)
    per_slot = 1 + max(launch.draft_depth * has_drafts, launch.ngram_depth)
    outputs = launch.batch if launch.embeddings else launch.slots * per_slot
    can_roll_back = model.shape.architecture in _ROLLING_BACK.split()
    rolls_back = can_roll_back and bool(_ROLLING_DRAFTS & set(launch.speculation))
    snapshots = 1 + launch.draft_depth * rolls_back
    return settle(model.shape, launch, range(model.shape.trunk), outputs, snapshots)


def _draft_launch(files: Files, launch: Launch, target: Context) -> Launch:
    if files.draft and (devices := launch.draft_devices) is not None:
        shares = (*launch.split, *[0.0] * len(devices))[: len(devices)]
        launch = replace(launch, devices=devices, split=shares if any(shares) else ())
    return replace(
        launch,
        context=target.cells * launch.streams,
        microbatch=launch.draft_microbatch or launch.microbatch,
        embeddings=False,
        cache_k=launch.draft_cache_k,
        cache_v=launch.draft_cache_v,
    )


def _draft_blocks(draft: Model, launch: Launch) -> range:
    shape = draft.shape
    if launch.mtp and not draft.has_head:
        raise shape.error("it has no MTP head for --spec-type draft-mtp: name one with -md")
    if not launch.mtp and not draft.has_trunk:
        raise shape.error("it holds only an MTP head, which needs --spec-type draft-mtp")
    return range(shape.trunk, shape.blocks) if launch.mtp else range(shape.trunk)


class _Tally:
    """Adds one model's buffers to an estimate."""

    def __init__(self, found: Estimate, launch: Launch, detail: Detail) -> None:
        self.estimate, self._launch, self._detail = found, launch, detail
        self._start(*launch.devices)

    def _start(self, *devices: str) -> None:
        for device in devices:
            self.estimate.runtime.setdefault(device, overhead.idle_runtime(device))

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
            self.estimate.margin[buffer] += allowed - size + overhead.doubt(model, buffer, allowed)

    def add_expert_cache(self, model: Model, placement: Placement) -> None:
        """The cards that run blocks whose experts are on the host share it as they share layers."""
        launch, on_host = self._launch, Counter[int]()
        for index in range(model.shape.trunk) if launch.expert_cache_mib else ():
            experts = [w.size for w in placement.blocks[index].on_host if "_exps" in w.name]
            if experts and (device := placement.layer_devices[index]) != HOST:
                on_host[device] += sum(experts)
        shares = {device: launch.split[device] if launch.split else 1 for device in on_host}
        for device, share in shares.items():
            budget = int(launch.expert_cache_mib * MIB * share / sum(shares.values()))
            self._add("moe_cache", "target", {device: min(budget, on_host[device])})

    def add_projector(self, projector: Projector) -> None:
        launch = self._launch
        local = (device for device in launch.devices if backend_of(device) != "RPC")
        device = launch.projector_device or next(local, None)
        sizes = [("CPU", projector.weights), ("CPU", projector.compute)]
        if device and launch.projector_on_device:
            self._start(device)
            self.estimate.margin[device] += overhead.projector_margin(projector.compute)
            sizes = [*((device, size) for _, size in sizes), ("CPU", projector.host_compute)]
        self.estimate.allocations += [
            Allocation("projector", buffer, size, "target", size) for buffer, size in sizes if size
        ]


def _largest_on_host(placement: Placement, block: int) -> int:
    return max((weight.size for weight in placement.blocks[block].on_host), default=0)


def _one_of_each_kind(model: Model, placement: Placement, blocks: list[int]) -> list[int]:
    kinds: dict[object, int] = {}
    for index in blocks:
        place = placement.layer_devices[index], _largest_on_host(placement, index)
        kind = model.shape.layers[index], len(model.blocks[index]), place
        kinds.setdefault(kind, index)
    return sorted({*kinds.values(), blocks[-1]})
