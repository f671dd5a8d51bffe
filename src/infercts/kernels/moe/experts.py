"""Launches one layer's experts: group, multiply twice, and combine."""

import math
from typing import Any

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, require, require_runnable
from infercts.kernels.hopper import launch_options
from infercts.kernels.moe.group_kernel import combine, group
from infercts.kernels.moe.multiply_kernel import multiply
from infercts.kernels.moe.packing import STEP, Packed, needs_packing, pack_experts
from infercts.kernels.moe.plan import Plan, Prepared, make_plan, shapes_of
from infercts.kernels.moe.prepare_kernel import prepare
from infercts.kernels.moe.validate import check_step
from infercts.protocol.matmul import FORMATS, Quantized
from infercts.protocol.moe import Experts

_FEW_PAIRS, _MANY_PAIRS = 256, 4096  # that a program of `group` reads at a time
_PREPARED_ROWS, _COMBINED_COLUMNS = 16, 1024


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

    (local, hidden, width), pairs, rows = layer.down.shape, ids.numel(), step.up.rows
    choices = ids, *ids.stride(), *_optional(layer.expert_map, 1, ids), ids.shape[1]
    is_few = pairs <= _FEW_PAIRS
    group[(local,)](
        *choices, step.slot_experts, step.slot_pairs, pairs, len(step.slot_experts), rows,
        *((1, 0) if step.is_sparse else (rows, 1)),
        BLOCK=_FEW_PAIRS if is_few else _MANY_PAIRS, num_warps=2 if is_few else 8,
        **launch_options(),
    )  # fmt: skip
    _multiply(x, layer, step, gated=True)
    _multiply(step.h if step.kind == "unpacked" else step.h[:, :width], layer, step, gated=False)
    combine[(len(x) * ceil_div(hidden, _COMBINED_COLUMNS),)](
        *choices, weights, *weights.stride(), step.results, step.results.stride(0),
        out, *out.stride(), hidden, CHOICES=8, COLUMNS=_COMBINED_COLUMNS, **launch_options(),
    )  # fmt: skip


def _optional(tensor: Tensor | None, dims: int, stand_in: Tensor) -> tuple[Any, ...]:
    """It, its strides, and whether it is there. A flag spares the builds that None would cost."""
    return (stand_in, *[0] * dims, 0) if tensor is None else (tensor, *tensor.stride(), 1)


def _multiply(a: Tensor, layer: Experts, plan: Plan, *, gated: bool) -> None:
    matrix, bias, tiles, prepared, out = (
        (layer.gate_up, layer.gate_up_bias, plan.up, plan.prepared_x, plan.h)
        if gated
        else (layer.down, layer.down_bias, plan.down, plan.prepared_h, plan.results)
    )
    _, rows, depth = matrix.shape
    size, pairs_per_row = rows // (1 + gated), len(out) // len(a)
    any_fp32 = plan.slot_pairs.view(torch.float32)
    static = layer.input_scales if plan.kind == "scaled" and plan.block == 16 else None
    input_scale = any_fp32 if static is None else static[1 - gated]
    a_scales = any_fp32
    if prepared:
        _prepare(a, prepared, input_scale, plan)
        a, a_scales = prepared.values, any_fp32 if prepared.scales is None else prepared.scales

    w = matrix if isinstance(matrix, Tensor) else matrix.values
    strides, factors = w.stride(), None
    if isinstance(matrix, Packed):
        w, strides, factors = matrix.tiles, matrix.tiles[..., 0].mT.stride(), matrix.factors
    is_ahead = tiles.ahead and (prepared is not None or not gated)  # `group` is two kernels back
    # Unpacked weights leave h in their own order, whose last step has gaps.
    covered = out.shape[1] if gated and plan.kind == "unpacked" else size
    blocks, glu = ceil_div(covered * (1 + gated), tiles.units), layer.glu
    multiply[(len(plan.slot_experts) * blocks,)](
        a, *a.stride(), a_scales, a_scales.stride(0), pairs_per_row,
        w, *strides, size, depth, *_scales(matrix, any_fp32),
        *_optional(factors, 1, any_fp32), input_scale, int(static is not None),
        *_optional(bias, 2, plan.results), plan.slot_experts, plan.slot_pairs,
        len(plan.slot_experts), out, out.stride(0),
        int(is_ahead), int(gated), float(glu.alpha), float(glu.beta), float(glu.limit or math.inf),
        KIND=plan.kind, BLOCK=plan.block, ALIGNED=plan.is_aligned,
        UNITS=tiles.units, TOKENS=tiles.tokens, EXTRA=tiles.extra, DEPTH=tiles.depth,
        WARPS=tiles.warps, STAGES=tiles.stages, num_warps=tiles.warps, num_stages=tiles.stages,
        **launch_options(tiles.registers),
    )  # fmt: skip


def _scales(matrix: Tensor | Quantized, stand_in: Tensor) -> tuple[Any, ...]:
    """They, their strides by expert, row and step, and the shift from a row to its block."""
    if isinstance(matrix, Tensor):
        return stand_in, 0, 0, 0, 0
    if isinstance(matrix, Packed):
        return matrix.words, *matrix.words.mT.stride(), 0
    form, (by_expert, down, across) = FORMATS[matrix.format], matrix.scales.stride()
    shift = (form.rows or 1).bit_length() - 1
    return matrix.scales, by_expert, down * bool(form.rows), across * bool(form.columns), shift


def _prepare(a: Tensor, prepared: Prepared, input_scale: Tensor, plan: Plan) -> None:
    rows, size = a.shape
    prepare[(ceil_div(rows, _PREPARED_ROWS) * ceil_div(size, STEP),)](
        a, *a.stride(), rows, size, prepared.values, prepared.scales, input_scale,
        KIND=plan.kind, BLOCK=plan.block, ROWS=_PREPARED_ROWS, **launch_options(),
    )  # fmt: skip
