"""The scaled matmul: by torch's fused operations on a GPU, and else in fp32."""

from torch import Tensor

from infercts.backends.plain.blas import fused_product
from infercts.backends.plain.quantized import dequantize, quantize, take_rows
from infercts.protocol import Quantized

__all__ = ["quantize", "scaled_matmul"]

# Weights are dequantised in pieces of about this many elements, which a CPU keeps in its cache.
_PIECE_ON_CPU, _PIECE_ON_GPU = 2**19, 2**26


def scaled_matmul(
    a: Quantized | Tensor, w: Quantized | Tensor, bias: Tensor | None, out: Tensor
) -> None:
    if not out.numel():
        return
    if out.is_cuda and (fused := fused_product(a, w, bias, out.dtype)) is not None:
        out.copy_(fused)
        return
    inputs, (outputs, depth) = dequantize(a), w.shape[-2:]
    piece = -(-(_PIECE_ON_GPU if out.is_cuda else _PIECE_ON_CPU) // (128 * depth)) * 128
    for first in range(0, outputs, piece):
        total = inputs @ dequantize(take_rows(w, first, piece)).mT
        if bias is not None:
            total += bias[first : first + piece]
        out[..., first : first + piece] = total
