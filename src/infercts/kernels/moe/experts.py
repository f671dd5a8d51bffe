"""Launches one layer's experts."""

import math
from typing import Any

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, require, require_runnable
from infercts.kernels.device import warp_size
from infercts.kernels.hopper import launch_options
from infercts.kernels.moe.group_kernel import combine, group, list_slots
from infercts.kernels.moe.multiply_kernel import multiply
from infercts.kernels.moe.packing import STEP, Packed, needs_packing, pack_experts
from infercts.kernels.moe.plan import GroupedPlan, Plan, Prepared, VectorPlan, make_plan, shapes_of
from infercts.kernels.moe.prepare_kernel import prepare
from infercts.kernels.moe.tiles import VECTOR_COLUMNS, HopperTiles, VectorTiles
from infercts.kernels.moe.validate import check_step
from infercts.kernels.moe.vector_kernel import down_and_sum, gate_and_up
from infercts.protocol.matmul import FORMATS, Quantized
from infercts.protocol.moe import Experts, Glu

_FEW_PAIRS, _MANY_PAIRS = 256, 4096  # that a program of `group` reads at a time
_PREPARED_ROWS, _COMBINED_COLUMNS = 16, 1024

Arguments = tuple[Any, ...]


def experts(
    x: Tensor, layer: Experts, ids: Tensor, weights: Tensor, out: Tensor, step: Plan | None = None
) -> None:
    """With no plan, it allocates its scratch and packs the layer on each call."""
    operands = check_step(x, layer, ids)
    operands.check("weights", weights, "tokens, chosen", (torch.float32,))
    operands.check("out", out, "tokens, hidden", (x.dtype,))
    require_runnable(x)
    if step is None:
        layer = pack_experts(layer)
        step = make_plan(x, layer, ids, None, lambda shape, dtype: x.new_empty(shape, dtype=dtype))
    is_planned = isinstance(step, Plan) and step.shapes == shapes_of(x, layer, ids)
    require(is_planned, "step must come from plan_experts, for these shapes, formats and alignment")
    is_packed = not (needs_packing(layer.gate_up) or needs_packing(layer.down))
    require(is_packed, "a layer of FP4 weights must come from pack_experts")
    if not len(x):
        return
    choices = ids, *ids.stride(), *_optional(layer.expert_map, 1, ids), ids.shape[1]
    if isinstance(step, VectorPlan):
        _by_vectors(x, layer, choices, weights, out, step)
    elif isinstance(step, GroupedPlan):
        _by_groups(x, layer, choices, weights, out, step)


def _by_vectors(
    x: Tensor, layer: Experts, choices: Arguments, weights: Tensor, out: Tensor, plan: VectorPlan
) -> None:
    def options(tiles: VectorTiles) -> dict[str, int]:
        sizes = {"COLUMNS": VECTOR_COLUMNS[plan.kind], "THREADS": tiles.warps * warp_size()}
        sizes |= {"BLOCK": plan.block, "ROWS": tiles.rows, "num_warps": tiles.warps}
        return sizes | {"num_stages": 1} | launch_options()  # weights go straight to registers

    (_, hidden, width), h = layer.down.shape, (plan.h, plan.h.stride(0))
    gate_and_up[(2 * width // plan.up.rows, choices[-1], len(x))](
        *choices, x, x.stride(0), *_values(layer.gate_up), *_matrix(layer, plan, out, gated=True),
        *h, *_glu(layer.glu), **options(plan.up),
    )  # fmt: skip
    down_and_sum[(hidden // plan.down.rows, len(x))](
        *choices, *h, *_values(layer.down), *_matrix(layer, plan, out, gated=False),
        weights, *weights.stride(), out, *out.stride(), **options(plan.down),
    )  # fmt: skip


def _by_groups(
    x: Tensor, layer: Experts, choices: Arguments, weights: Tensor, out: Tensor, plan: GroupedPlan
) -> None:
    (local, hidden, width), ids, (slots, rows) = layer.down.shape, choices[0], plan.slot_pairs.shape
    is_few = ids.numel() <= _FEW_PAIRS
    group[(local,)](
        *choices, plan.slot_experts, plan.slot_sizes, plan.slot_pairs, ids.numel(), slots, rows,
        *((1, 0) if plan.is_sparse else (rows, 1)), DENSE=not is_few and ids.is_contiguous(),
        BLOCK=_FEW_PAIRS if is_few else _MANY_PAIRS, num_warps=2 if is_few else 8,
        **launch_options(),
    )  # fmt: skip
    tokens = _prepare(x, plan.prepared_x, layer, plan, gated=True)
    if isinstance(plan.tiles, HopperTiles):
        list_slots[(1,)](
            plan.slot_experts, plan.slot_sizes, slots, plan.listed, BLOCK=512, num_warps=8,
            **launch_options(),
        )  # fmt: skip
    _multiply(tokens, layer, plan, gated=True)
    h = _prepare(plan.h[:, :width], plan.prepared_h, layer, plan, gated=False)
    _multiply(h, layer, plan, gated=False)
    combine[(len(x) * ceil_div(hidden, _COMBINED_COLUMNS),)](
        *choices, weights, *weights.stride(), plan.results, plan.results.stride(0),
        out, *out.stride(), hidden, CHOICES=8, COLUMNS=_COMBINED_COLUMNS, **launch_options(),
    )  # fmt: skip


def _prepare(
    a: Tensor, prepared: Prepared | None, layer: Experts, plan: Plan, *, gated: bool
) -> Prepared:
    if prepared is None:
        return Prepared(a, None)
    rows, size = a.shape
    prepare[(ceil_div(rows, _PREPARED_ROWS) * ceil_div(size, STEP),)](
        a, *a.stride(), rows, size, prepared.values, prepared.scales,
        _input_scale(layer, plan, gated=gated)[0], int(gated),
        KIND=plan.kind, BLOCK=plan.block, ROWS=_PREPARED_ROWS, **launch_options(),
    )  # fmt: skip
    return prepared


def _multiply(tokens: Prepared, layer: Experts, plan: GroupedPlan, *, gated: bool) -> None:
    matrix, out = (layer.gate_up, plan.h) if gated else (layer.down, plan.results)
    a, a_scales = tokens.values, _any_fp32(plan) if tokens.scales is None else tokens.scales
    tiles, slots, pairs_per_row = plan.tiles, len(plan.slot_experts), len(out) // len(a)
    # Unpacked weights leave h in their own order, whose last step has gaps.
    rows = 2 * out.shape[1] if gated and plan.kind == "unpacked" else matrix.shape[1]
    blocks, (w, *strides) = ceil_div(rows, tiles.units), _values(matrix)
    rest = _matrix(layer, plan, plan.results, gated=gated)
    results = out, out.stride(0), int(gated), *_glu(layer.glu)
    if isinstance(tiles, HopperTiles):
        from infercts.kernels.moe.hopper_fetch_kernel import described
        from infercts.kernels.moe.hopper_multiply_kernel import THREAD_REGISTERS, multiply_in_turn

        w = w.flatten(0, 1).view(torch.uint16) if isinstance(matrix, Packed) else w
        multiply_in_turn[(tiles.programs,)](
            a, a.stride(0), a_scales, pairs_per_row, described(w, tiles.units, gated=gated), *rest,
            plan.listed, plan.slot_pairs, blocks, int(matrix.shape[2] <= tiles.short_row), *results,
            KIND=plan.kind, BLOCK=plan.block, WIDTHS=(0, *tiles.widths), DEPTH=tiles.depth,
            STAGES=tiles.stages, FETCHER_REGISTERS=tiles.fetcher_registers,
            num_warps=4, maxnreg=THREAD_REGISTERS.value, launch_pdl=True,
        )  # fmt: skip
        return
    multiply[(slots * blocks,)](
        a, *a.stride(), a_scales, a_scales.stride(0), pairs_per_row, w, *strides, *rest,
        *_input_scale(layer, plan, gated=gated), plan.slot_experts, plan.slot_pairs, slots,
        *results, KIND=plan.kind, BLOCK=plan.block, ALIGNED=plan.is_aligned,
        UNITS=tiles.units, TOKENS=tiles.tokens, EXTRA=tiles.extra, DEPTH=tiles.depth,
        WARPS=tiles.warps, STAGES=tiles.stages, num_warps=tiles.warps, num_stages=tiles.stages,
        **launch_options(),
    )  # fmt: skip


def _optional(tensor: Tensor | None, dims: int, stand_in: Tensor) -> Arguments:
    """It, its strides, and whether it is there. A flag spares the builds that None would cost."""
    return (stand_in, *[0] * dims, 0) if tensor is None else (tensor, *tensor.stride(), 1)


def _any_fp32(plan: Plan) -> Tensor:
    return plan.h.view(torch.float32)


def _input_scale(layer: Experts, plan: Plan, *, gated: bool) -> Arguments:
    static = layer.input_scales if plan.kind == "scaled" and plan.block == 16 else None
    return _optional(None if static is None else static[1 - gated], 0, _any_fp32(plan))


def _glu(glu: Glu) -> Arguments:
    return float(glu.alpha), float(glu.beta), float(glu.limit or math.inf)


def _values(matrix: Tensor | Quantized) -> Arguments:
    """They, and their strides by expert, row and column. Packed weights go by steps."""
    if isinstance(matrix, Packed):
        return matrix.tiles, *matrix.tiles[..., 0].mT.stride()
    w = matrix if isinstance(matrix, Tensor) else matrix.values
    return w, *w.stride()


def _matrix(layer: Experts, plan: Plan, like_x: Tensor, *, gated: bool) -> Arguments:
    """What MATRIX_ARGUMENTS names after the values' strides."""
    matrix, bias = (layer.gate_up, layer.gate_up_bias) if gated else (layer.down, layer.down_bias)
    (_, rows, depth), any_fp32 = matrix.shape, _any_fp32(plan)
    factors = _optional(matrix.factors if isinstance(matrix, Packed) else None, 1, any_fp32)
    return (
        rows // (1 + gated),
        depth,
        *_scales(matrix, any_fp32),
        *factors,
        *_optional(bias, 2, like_x),
    )


def _scales(matrix: Tensor | Quantized, stand_in: Tensor) -> Arguments:
    """They, their strides by expert, row and step, and the shift from a row to its block."""
    if isinstance(matrix, Tensor):
        return stand_in, 0, 0, 0, 0
    if isinstance(matrix, Packed):
        return matrix.words, *matrix.words.mT.stride(), 0
    form, (by_expert, down, across) = FORMATS[matrix.format], matrix.scales.stride()
    shift = (form.rows or 1).bit_length() - 1
    return matrix.scales, by_expert, down * bool(form.rows), across * bool(form.columns), shift
