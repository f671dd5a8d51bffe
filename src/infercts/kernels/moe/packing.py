"""FP4 weights with their scales in whole words, since single bytes cannot be fetched ahead."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from infercts.kernels.arguments import Operands
from infercts.kernels.moe.validate import check_layer
from infercts.protocol.matmul import FORMATS, Quantized
from infercts.protocol.moe import Experts

STEP = 128  # columns of a quantised matrix that a program takes at a time
_E8M0_ONE = 127


@dataclass(frozen=True)
class Packed(Quantized):
    words: Tensor = field(kw_only=True)  # int32 [E, words, N]: each has four of a row's scales
    factors: Tensor = field(kw_only=True)  # fp32 [E], on all of an expert's scales in `words`


def pack_experts(layer: Experts) -> Experts:
    """Once for each layer. The values are not copied, and other formats need no packing."""
    check_layer(Operands(), layer)
    return replace(layer, gate_up=_packed(layer.gate_up), down=_packed(layer.down))


def needs_packing(matrix: Tensor | Quantized) -> bool:
    is_fp4 = isinstance(matrix, Quantized) and FORMATS[matrix.format].element == "e2m1"
    return is_fp4 and not isinstance(matrix, Packed)


def _packed(matrix: Tensor | Quantized) -> Tensor | Quantized:
    if isinstance(matrix, Tensor) or not needs_packing(matrix):
        return matrix
    experts, rows, columns = matrix.shape
    blocks = FORMATS[matrix.format].scale_shape(1, columns + -columns % STEP)[1]
    padded = torch.zeros(experts, rows, blocks, dtype=torch.uint8, device=matrix.scales.device)
    padded[..., : matrix.scales.shape[2]] = matrix.scales.view(torch.uint8)
    factors = matrix.global_scale
    if factors is None:  # no e8m0 scale stays above 1, so unpacking can fold 2^126 into it
        largest = padded.amax((1, 2), keepdim=True).clamp(1, 254)
        padded = (padded.short() - largest + _E8M0_ONE).clamp(0, _E8M0_ONE).to(torch.uint8)
        factors = (largest.flatten().int() << 23).view(torch.float32)
    return Packed(**vars(matrix), words=padded.view(torch.int32).mT.contiguous(), factors=factors)
