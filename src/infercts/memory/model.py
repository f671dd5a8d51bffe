"""A model, and where a launch puts each of its weights."""

import re
from bisect import bisect_right
from collections import Counter
from functools import cached_property
from itertools import accumulate

from msgspec import Struct

from infercts.errors import InputError, unknown
from infercts.memory.architectures import COMPRESSING, ENCODERS
from infercts.memory.graph.nodes import Tensor
from infercts.memory.header import Header, Metadata, Weight
from infercts.memory.launch import HOST, Launch, Offload, Override, is_host_buffer
from infercts.memory.shape import Shape
from infercts.memory.units import GIB, TENSOR_TYPES, round_up

DEVICE_ALIGNMENT, HOST_ALIGNMENT = 128, 32
_CUDA_ROW_STEP = 512
_LAZY_TABLE, _LAZY_ABOVE = "per_layer_token_embd", 4 * GIB
_INPUTS = ("token_embd", "token_types", "position_embd", _LAZY_TABLE)
_WITH_FIRST_BLOCK = ("token_embd_norm", "per_layer_model_proj", "per_layer_proj_norm")
_NOT_MATRICES = re.compile(r"conv1d|norm|bias|ssm_[ad]$")


class Group(Struct, frozen=True):
    """The weights of one block, or those outside the blocks, by name without `.weight`."""

    tensors: dict[str, Tensor]
    device_bytes: Counter[int]
    on_host: list[Weight]


class Placement(Struct, dict=True):
    layer_devices: list[int]  # of each block, then of the output layer
    blocks: list[Group]
    outer: Group
    lazy: Weight | None
    all_layers: bool

    @cached_property
    def device_bytes(self) -> Counter[int]:
        total = Counter(self.outer.device_bytes)
        for block in self.blocks:
            total.update(block.device_bytes)
        return total

    @cached_property
    def on_host(self) -> list[Weight]:
        groups = (self.outer, *self.blocks)
        return list({weight.name: weight for g in groups for weight in g.on_host}.values())

    @cached_property
    def mapped(self) -> list[tuple[int, int]]:
        """For each shard, the span from its first host weight to its last, and their own bytes."""
        spans = []
        for shard in sorted({weight.shard for weight in self.on_host}):
            own = [weight for weight in self.on_host if weight.shard == shard]
            span = max(w.offset + w.size for w in own) - min(w.offset for w in own)
            spans.append((span, sum(weight.size for weight in own)))
        return spans


class Model:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.shape = Shape(header.file, header.architecture, _as_loaded(header))
        self.outer: dict[str, Weight] = {}
        self.blocks: list[dict[str, Weight]] = [{} for _ in range(self.shape.blocks)]
        for weight in header.weights:
            name = weight.name.removesuffix(".weight")
            prefix, index, rest = [*name.split(".", 2), "", ""][:3]
            if prefix == "blk" and index.isdecimal() and int(index) < self.shape.blocks:
                self.blocks[int(index)][rest] = weight
            else:
                self.outer[name] = weight
        if "token_embd" not in self.outer:
            raise self.shape.error("it has no token_embd tensor, so it is no language model")
        self.vocabulary = self.outer["token_embd"].shape[-1]
        self.has_trunk = any(self.blocks[: self.shape.trunk])
        self.has_head = any(self.blocks[self.shape.trunk :])
        self.has_experts = any("ffn_down_exps" in block for block in self.blocks)
        self.converted_row, self.has_float_matrices = self._converted_row()
        # A search places the same block, and the whole model, in the same way many times.
        self._placements: dict[tuple[object, ...], Placement] = {}
        self._groups: dict[tuple[object, ...], Group] = {}

    def _converted_row(self) -> tuple[int, bool]:
        """The most that any product converts, in bytes a token, and whether any is in floats."""
        most, has_floats = 0, False
        kinds = {(name, w.shape, w.type) for block in self.blocks for name, w in block.items()}
        for name, shape, kind in kinds:
            if len(shape) > 1 and not _NOT_MATRICES.search(name):
                in_floats = TENSOR_TYPES.get(kind, ("", 0, 0))[1] == 1
                copies = self.shape.count("expert_used_count") if name.endswith("_exps") else 1
                # Floats convert the output too. Quantized weights take inputs of 9 bits.
                row = 2 * sum(shape[:2]) if in_floats else shape[0] * 9 // 8
                most, has_floats = max(most, row * copies), has_floats or in_floats
        return most, has_floats

    def lazy_table(self, mode: str) -> Weight | None:
        table = self.outer.get(_LAZY_TABLE)
        is_lazy = table and mode != "off" and (mode == "on" or table.size > _LAZY_ABOVE)
        return table if is_lazy else None

    def place(self, launch: Launch, offload: Offload) -> Placement:
        key = offload, launch.devices, launch.split, launch.mtp, launch.lazy
        if key not in self._placements:
            self._placements[key] = self._place(launch, offload)
        return self._placements[key]

    def _place(self, launch: Launch, offload: Offload) -> Placement:
        devices = _layer_devices(self.shape.blocks + 1, launch, offload.layers)
        loaded = self.shape.blocks if launch.mtp else self.shape.trunk
        blocks = []
        for index, weights in enumerate(self.blocks[:loaded]):
            rules = tuple(
                (rule.pattern, rule.device)
                for rule in offload.overrides
                if rule.blocks is None or index in rule.blocks
            )
            key = (index, devices[index], rules, launch.devices)
            if key not in self._groups:
                homes = dict.fromkeys(weights, devices[index])
                self._groups[key] = _group(weights, homes, rules, launch)
            blocks.append(self._groups[key])
        lazy = self.lazy_table(launch.lazy)
        outer = self._place_outer(launch, offload.overrides, devices, lazy)
        return Placement(devices, blocks, outer, lazy, offload.layers > self.shape.blocks)

    def _place_outer(
        self,
        launch: Launch,
        overrides: tuple[Override, ...],
        devices: list[int],
        lazy: Weight | None,
    ) -> Group:
        weights = {name: weight for name, weight in self.outer.items() if weight is not lazy}
        if self.shape.architecture not in ENCODERS:
            weights.setdefault("output", weights["token_embd"])  # tied: the device gets a copy
        homes = {}
        for name, weight in list(weights.items()):
            stem = name.partition(".")[0]
            if stem.startswith("rope_"):  # every device that runs a block gets its own
                del weights[name]
                for device in set(devices[:-1]):
                    weights[f"{name}.{device}"], homes[f"{name}.{device}"] = weight, device
            else:
                homes[name] = (
                    HOST if stem in _INPUTS else devices[0 if stem in _WITH_FIRST_BLOCK else -1]
                )
        rules = tuple((o.pattern, o.device) for o in overrides if o.blocks is None)
        return _group(weights, homes, rules, launch)


def _as_loaded(header: Header) -> Metadata:
    """Some DeepSeek V4 files declare an MTP head that they leave out of their blocks."""
    if header.architecture not in COMPRESSING or any(".eh_proj" in w.name for w in header.weights):
        return header.metadata
    return header.metadata | {"nextn_predict_layers": 0}


def _layer_devices(layers: int, launch: Launch, offloaded: int) -> list[int]:
    """The last layers go to the devices, divided by their shares."""
    offloaded = min(offloaded, layers) if launch.devices else 0
    ends = list(accumulate(launch.split or [1.0] * len(launch.devices)))
    # The small step gives a layer on a boundary to the later device, whatever the rounding.
    places = [bisect_right(ends, (n / offloaded + 1e-9) * ends[-1]) for n in range(offloaded)]
    return [HOST] * (layers - offloaded) + places


def _group(
    weights: dict[str, Weight],
    homes: dict[str, int],
    rules: tuple[tuple[str, str], ...],
    launch: Launch,
) -> Group:
    group = Group({}, Counter(), [])
    pads_rows = any(device.startswith(("CUDA", "ROCm")) for device in launch.devices)
    compiled = [(re.compile(pattern).search, _device_named(to, launch)) for pattern, to in rules]
    for name, weight in weights.items():
        device = homes[name]
        for matches, destination in compiled:
            if matches(weight.name):
                device = destination
                break
        padding = _row_padding(weight) if pads_rows else 0
        group.tensors[name] = Tensor.weight(weight.size, padding, device, weight.shape)
        if device == HOST:
            group.on_host.append(weight)
        else:
            group.device_bytes[device] += round_up(weight.size + padding, DEVICE_ALIGNMENT)
    return group


def _device_named(name: str, launch: Launch) -> int:
    if is_host_buffer(name):
        return HOST
    if name not in launch.devices:
        raise InputError(f"-ot: {unknown('device', name, ['CPU', *launch.devices])}")
    return launch.devices.index(name)


def _row_padding(weight: Weight) -> int:
    """CUDA's kernels read past a quantized tensor's last row."""
    _, block, size = TENSOR_TYPES.get(weight.type, ("", 1, 0))
    return -weight.shape[0] % _CUDA_ROW_STEP * size // block if block > 1 else 0
