"""FP4 weights in tiles, so that a program reads whole lines, and their scales in whole words."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from infercts.kernels.arguments import Operands, ceil_div
from infercts.kernels.moe.validate import check_layer
from infercts.protocol.matmul import FORMATS, Quantized
from infercts.protocol.moe import Experts

STEP = 128  # columns of a quantised matrix that a program takes at a time
_E8M0_ONE = 127


@dataclass(frozen=True)
class Packed(Quantized):
    """`values` and `scales` keep only their shapes, so the originals can be freed."""

    tiles: Tensor = field(kw_only=True)  # uint8 [E, steps, N, 64]
    words: Tensor = field(kw_only=True)  # int32 [E, words, N]: each has four of a row's scales
    factors: Tensor = field(kw_only=True)  # fp32 [E], on all of an expert's scales in `words`


def pack_experts(layer: Experts) -> Experts:
    """Once for each layer. Only FP4 weights are copied."""
    check_layer(Operands(), layer)
    return replace(layer, gate_up=_packed(layer.gate_up), down=_packed(layer.down))


def needs_packing(matrix: Tensor | Quantized) -> bool:
    is_fp4 = isinstance(matrix, Quantized) and FORMATS[matrix.format].element == "e2m1"
    return is_fp4 and not isinstance(matrix, Packed)


def _in_runs(matrices: Tensor, run: int, runs: int) -> Tensor:
    """Bytes [E, N, K] as [E, runs, N, run], with zeros behind each row."""
    (experts, rows, columns), data = matrices.shape, matrices.view(torch.uint8)
    result, whole = data.new_zeros(experts, runs, rows, run), columns // run
    by_row = result.transpose(1, 2)
    by_row[:, :, :whole] = torch.unflatten(data[..., : whole * run], 2, (whole, run))
    by_row[:, :, whole : whole + 1, : columns % run] = data[:, :, None, whole * run :]
    return result


def _packed(matrix: Tensor | Quantized) -> Tensor | Quantized:
    if isinstance(matrix, Tensor) or not needs_packing(matrix):
        return matrix
    steps, factors = ceil_div(matrix.shape[2], STEP), matrix.global_scale
    blocks = FORMATS[matrix.format].scale_shape(1, steps * STEP)[1]
    scales = _in_runs(matrix.scales, 4, blocks // 4)
    if factors is None:  # no e8m0 scale stays above 1, so unpacking can fold 2^126 into it
        largest = scales.amax((1, 2, 3), keepdim=True).clamp(1, 254)
        scales = (scales.short() - largest + _E8M0_ONE).clamp(0, _E8M0_ONE).to(torch.uint8)
        factors = (largest.flatten().int() << 23).view(torch.float32)
    no_values, no_scales = (x.new_empty(()).expand(x.shape) for x in (matrix.values, matrix.scales))
    return Packed(
        no_values,
        no_scales,
        matrix.format,
        matrix.global_scale,
        tiles=_in_runs(matrix.values, STEP // 2, steps),
        words=scales.view(torch.int32)[..., 0],
        factors=factors,
    )
