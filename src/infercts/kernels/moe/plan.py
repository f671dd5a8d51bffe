"""A step's tiles and scratch, from its shapes and the target. No tensor's contents are read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div
from infercts.kernels.device import active_target
from infercts.kernels.moe.packing import STEP, Packed, needs_packing
from infercts.kernels.moe.tiles import (
    MOST_UNITS,
    HopperTiles,
    Kind,
    Sizes,
    Tiles,
    VectorTiles,
    tiles_for,
    vector_tiles,
)
from infercts.kernels.moe.validate import check_step, storage_of
from infercts.protocol import Allocator, Planning
from infercts.protocol.matmul import FORMATS
from infercts.protocol.moe import Experts
from infercts.targets import Target

_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Prepared:
    """Activations as `prepare` leaves them."""

    values: Tensor
    scales: Tensor | None


@dataclass(frozen=True)
class Plan:
    shapes: tuple[object, ...]  # of the step that it was made for
    kind: Kind
    block: int  # columns that share a scale
    h: Tensor  # [pairs, width and padding]


@dataclass(frozen=True)
class VectorPlan(Plan):
    up: VectorTiles
    down: VectorTiles


@dataclass(frozen=True)
class GroupedPlan(Plan):
    is_aligned: bool
    tiles: Tiles | HopperTiles
    is_sparse: bool  # whether each pair has a slot, and most experts have no pair
    slot_experts: Tensor  # int32 [slots]
    slot_sizes: Tensor  # int32 [slots]
    slot_pairs: Tensor  # int32 [slots, rows of a tile]
    listed: Tensor  # int32, for `list_slots`
    results: Tensor  # [pairs, hidden and padding]
    prepared_x: Prepared | None
    prepared_h: Prepared | None


def plan_experts(x: Tensor, layer: Experts, ids: Tensor, planning: Planning) -> Plan:
    """One plan serves every step and layer of the same shapes, formats and alignment."""
    check_step(x, layer, ids)
    return make_plan(x, layer, ids, planning.target, planning.workspace)


def shapes_of(x: Tensor, layer: Experts, ids: Tensor) -> tuple[object, ...]:
    types = x.dtype, x.device, *storage_of(layer.down), layer.input_scales is None
    return *ids.shape, *layer.down.shape, *types, _all_aligned(x, layer), _is_aligned(x)


def make_plan(
    x: Tensor, layer: Experts, ids: Tensor, target: Target | None, allocate: Allocator
) -> Plan:
    (experts, hidden, width), pairs = layer.down.shape, ids.numel()
    kind, block = _kind(layer, target)
    among = experts if layer.expert_map is None else max(len(layer.expert_map), 1)
    is_aligned = _all_aligned(x, layer)
    sizes = Sizes(kind, len(x), experts, hidden, width, pairs / among, is_aligned, _is_aligned(x))

    def padded(size: int, multiple: int, dtype: torch.dtype) -> Tensor:
        return allocate((pairs, ceil_div(size, multiple) * multiple), dtype)

    def prepared(rows: int, size: int) -> Prepared | None:
        if isinstance(layer.down, Tensor):
            return None
        size = ceil_div(size, STEP) * STEP
        if kind == "unpacked":
            return Prepared(allocate((rows, size), torch.bfloat16), None)
        values = allocate((rows, size // (1 + (kind == "scaled"))), layer.down.values.dtype)
        return Prepared(values, allocate((rows, size // block), layer.down.scales.dtype))

    h = padded(width, STEP, torch.bfloat16 if kind == "unpacked" else x.dtype)
    common = shapes_of(x, layer, ids), kind, block, h
    if both := vector_tiles(sizes, target):
        return VectorPlan(*common, *both)
    tiles = tiles_for(sizes, target)
    slots = min(pairs, pairs // tiles.rows + experts)
    return GroupedPlan(
        *common,
        is_aligned=is_aligned,
        tiles=tiles,
        is_sparse=slots == pairs,
        slot_experts=allocate((slots,), torch.int32),
        slot_sizes=allocate((slots,), torch.int32),
        slot_pairs=allocate((slots, tiles.rows), torch.int32),
        listed=allocate((1 + 3 * slots,), torch.int32),
        results=padded(hidden, MOST_UNITS, x.dtype),
        prepared_x=prepared(len(x), hidden),
        prepared_h=None if kind == "unpacked" else prepared(pairs, width),
    )


def _kind(layer: Experts, target: Target | None) -> tuple[Kind, int]:
    if isinstance(layer.down, Tensor):
        return "plain", 0
    form = FORMATS[layer.down.format]
    if form.element != "e2m1" or form.columns is None:
        return "fp8", STEP
    is_native = target is not None and target.fp4_dot == "scaled"
    if form.scale == "e4m3":  # only NVIDIA has the instruction, and Triton emulates it on no card
        runs_on = getattr(active_target(), "arch", 120)
        is_native &= target is not None and not target.is_amd and str(runs_on).startswith("12")
        is_native &= layer.input_scales is not None
    return "scaled" if is_native else "unpacked", form.columns


def _is_aligned(tensor: Tensor) -> bool:
    """Whether its rows are whole vectors."""
    counts = *tensor.stride()[:-1], tensor.shape[-1]
    offsets = tensor.data_ptr(), *(count * tensor.element_size() for count in counts)
    is_dense = tensor.stride(-1) == 1 and all(counts)
    return is_dense and not any(offset % _VECTOR_BYTES for offset in offsets)


def _all_aligned(x: Tensor, layer: Experts) -> bool:
    """Only 16-bit weights are multiplied by x as it is, and FP4 weights are packed."""
    if isinstance(layer.down, Packed) or needs_packing(layer.down):
        return True
    stored = [m if isinstance(m, Tensor) else m.values for m in (layer.gate_up, layer.down)]
    return all(map(_is_aligned, stored + [x] * isinstance(layer.down, Tensor)))
