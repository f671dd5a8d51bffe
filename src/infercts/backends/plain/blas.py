"""Products by torch's fused operations, which call the vendor's BLAS."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from infercts.protocol import Quantized

_WHOLE_ROWS = "fp8-tensor", "fp8-row"


def fused_product(
    a: Quantized | Tensor, w: Quantized | Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """None where torch has no such operation for these formats and sizes on this card."""
    bias = None if bias is None else _dense(bias)
    if isinstance(a, Tensor) and isinstance(w, Tensor):
        is_fused = a.dtype == dtype and (bias is None or w.dim() == 2)
        return _unquantized(_dense(a), _dense(w), bias) if is_fused else None
    if isinstance(a, Tensor) or isinstance(w, Tensor) or w.shape[0] % 16 or w.values.shape[1] % 16:
        return None
    is_nvidia, capability = not torch.version.hip, torch.cuda.get_device_capability()
    if a.format == w.format == "fp8-tensor" and capability >= (8, 9):
        return _scaled(a.values, w.values, _dense(a.scales), _dense(w.scales), bias, dtype)
    if a.format in _WHOLE_ROWS and w.format in _WHOLE_ROWS and dtype == torch.bfloat16:
        left, right = (_dense(x.scales.expand(x.shape[0], 1)) for x in (a, w))
        is_built = capability >= (8, 9)
        return _scaled(a.values, w.values, left, right.T, bias, dtype) if is_built else None
    total = None
    if (a.format, w.format) == ("fp8-group", "fp8-block") and is_nvidia and capability == (9, 0):
        total = _in_blocks(a, w, dtype if bias is None else torch.float32)
    elif a.format == w.format and a.format in ("mxfp8", "nvfp4") and is_nvidia:
        total = _microscaled(a, w) if capability >= (10, 0) else None
    return total if total is None or bias is None else total + bias


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned."""
    is_dense = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    return (
        tensor
        if is_dense and tensor.data_ptr() % 16 == 0
        else tensor.new_empty(tensor.shape).copy_(tensor)
    )


def _unquantized(a: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """By default cuBLAS may add the parts of a split K in 16 bits."""
    settings: Any = torch.backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    before = {name: getattr(settings, name) for name in names}
    try:
        for name in names:
            setattr(settings, name, False)
        return linear(a, w, bias) if w.dim() == 2 else a @ w.mT
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _scaled(
    a: Tensor, w: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return torch._scaled_mm(_dense(a), _dense(w).T, left, right, bias, out_dtype=dtype)


def _in_blocks(a: Quantized, w: Quantized, dtype: torch.dtype) -> Tensor | None:
    """cuBLAS takes rows and groups in fours, and has these scales from CUDA 12.9 on."""
    version = tuple(map(int, str(torch.version.cuda).split(".")))
    if a.shape[1] % 512 or version < (12, 9) or torch.__version__ < "2.9":
        return None
    rows, more = a.shape[0], (0, 0, 0, -a.shape[0] % 4)
    values, scales = a.values, a.scales
    if more[-1]:
        values, scales = pad(values.view(torch.uint8), more).view(values.dtype), pad(scales, more)
    return _scaled(values, w.values, _dense(scales.T).T, _dense(w.scales).T, None, dtype)[:rows]


def swizzled(scales: Tensor) -> Tensor:
    """In NVIDIA's tiles of 128 rows by 4 columns, where rows 32 apart are neighbours."""
    rows, columns = scales.shape
    padded = pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(padded.shape).view(scales.dtype)


def _microscaled(a: Quantized, w: Quantized) -> Tensor:
    left, right = swizzled(a.scales), swizzled(w.scales)
    if a.global_scale is None or w.global_scale is None:
        left, right = (x.view(torch.float8_e8m0fnu) for x in (left, right))
        return _scaled(a.values, w.values, left, right, None, torch.float32)
    pairs = [_dense(x.values).view(torch.float4_e2m1fn_x2) for x in (a, w)]
    total = _scaled(pairs[0], pairs[1], left, right, None, torch.float32)
    return total * (a.global_scale * w.global_scale)
