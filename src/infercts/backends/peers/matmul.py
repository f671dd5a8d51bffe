"""What the adapters of the scaled matmul share."""

from dataclasses import replace

from torch import Tensor

from infercts.protocol import Limit, Quantized
from infercts.targets import Target

# No library's product takes strides, more than one matrix, or an empty one.
DENSE_ONLY = "strided-io", "odd-strides", "batched", "fp32-output"
SOME_ROWS = {"m": Limit(least=1)}


def has_fp4(target: Target) -> bool:
    """Whether it is an NVIDIA card with block-scaled instructions."""
    return not target.is_amd and int(target.arch.removeprefix("sm_")) >= 100


def by_column(matrix: Quantized, multiple: int = 1) -> Quantized:
    """With its scales stored column by column, and each column padded to a multiple of rows."""
    rows, columns = matrix.scales.shape
    room = matrix.scales.new_zeros(columns, rows + -rows % multiple)
    return replace(matrix, scales=room.T[:rows].copy_(matrix.scales))


def biased(product: Tensor, bias: Tensor | None) -> Tensor:
    """As engines add a bias where the kernel takes none. That is `bias-after-rounding`."""
    return product if bias is None else product + bias


def both_global_scales(a: Quantized, w: Quantized) -> Tensor | None:
    if a.global_scale is None or w.global_scale is None:
        return None
    return (a.global_scale * w.global_scale).view(1)


def inverse_global_scale(matrix: Quantized) -> Tensor | None:
    """NVIDIA's quantisers multiply by it."""
    return None if matrix.global_scale is None else matrix.global_scale.reciprocal().view(1)


def fill(out: Quantized, values: Tensor, scales: Tensor) -> None:
    """From a quantiser that allocates its results, in types and shapes of its own."""
    for room, result in (out.values, values), (out.scales, scales):
        if result.data_ptr() != room.data_ptr():
            room.copy_(result.view(room.dtype).reshape(room.shape))
