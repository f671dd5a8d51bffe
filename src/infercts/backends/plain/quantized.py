"""Writes and reads the block formats. Leading dimensions, such as that of experts, pass through."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.protocol.matmul import FORMATS, BlockFormat, Quantized

_LEAST_AMAX = 1e-10


def new_quantized(
    x: Tensor,
    format: str,
    fp8: torch.dtype = torch.float8_e4m3fn,
    global_scale: Tensor | None = None,
) -> Quantized:
    """Unwritten room for x. `fp8` is the element type of the formats with fp32 scales."""
    form, (*leading, rows, columns) = FORMATS[format], x.shape
    types = {"fp32": torch.float32, "e4m3": torch.float8_e4m3fn}
    element = fp8 if form.scale == "fp32" else types.get(form.element, torch.uint8)
    values = x.new_empty(*leading, rows, columns // form.per_byte, dtype=element)
    shape = *leading, *form.scale_shape(rows, columns)
    scales = x.new_empty(shape, dtype=types.get(form.scale, torch.uint8))
    return Quantized(values, scales, format, global_scale)


def dequantize(matrix: Quantized | Tensor) -> Tensor:
    """To fp32."""
    if isinstance(matrix, Tensor):
        return matrix.float()
    values = _numbers(matrix.values)
    return values.mul_(_spread(_factors(matrix), FORMATS[matrix.format], values))


def take_rows(matrix: Quantized | Tensor, first: int, count: int) -> Quantized | Tensor:
    """`first` is at the start of a block."""
    if isinstance(matrix, Tensor):
        return matrix[..., first : first + count, :]
    values, scales = matrix.values[..., first : first + count, :], matrix.scales
    if side := FORMATS[matrix.format].rows:
        scales = scales[..., first // side : -(-(first + count) // side), :]
    return replace(matrix, values=values, scales=scales)


def quantize(x: Tensor, out: Quantized) -> None:
    if not x.numel():
        return
    form, x = FORMATS[out.format], x.float()
    limit = 6.0 if form.element == "e2m1" else torch.finfo(out.values.dtype).max
    if out.scale_rule != "given":
        out.scales.copy_(_scales(_block_maxima(x, form), limit, out))
    divisors = _spread(_factors(out), form, x)
    quotients = torch.where(divisors > 0, x / divisors, 0).clamp(-limit, limit)
    out.values.copy_(_to_e2m1(quotients) if form.element == "e2m1" else quotients)


def _scales(amax: Tensor, limit: float, out: Quantized) -> Tensor:
    if out.global_scale is not None:
        return (amax / (limit * out.global_scale[..., None, None])).clamp(max=448)
    if FORMATS[out.format].scale == "e8m0":
        return _exponent_above(amax, limit)
    amax = amax.clamp(min=_LEAST_AMAX)
    if out.scale_rule == "power-of-two":
        return _from_e8m0(_exponent_above(amax, limit))
    return amax / limit


def _exponent_above(amax: Tensor, limit: float) -> Tensor:
    """As e8m0: the least power of two that is amax / limit or more. The bits make it exact."""
    limit_bits = int(torch.tensor(limit, dtype=torch.float32, device="cpu").view(torch.int32))
    return ((amax.view(torch.int32) - limit_bits + 0x7FFFFF >> 23) + 127).clamp(min=1)


def _from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def _factors(matrix: Quantized) -> Tensor:
    if FORMATS[matrix.format].scale == "e8m0":
        return _from_e8m0(matrix.scales)
    if matrix.global_scale is None:
        return matrix.scales
    return _numbers(matrix.scales) * matrix.global_scale[..., None, None]


def _spread(per_block: Tensor, form: BlockFormat, like: Tensor) -> Tensor:
    for dim, side in (-2, form.rows), (-1, form.columns):
        if side and side > 1:
            per_block = per_block.repeat_interleave(side, dim).narrow(dim, 0, like.shape[dim])
    return per_block


def _block_maxima(x: Tensor, form: BlockFormat) -> Tensor:
    *leading, rows, columns = x.shape
    down, across = form.rows or rows, form.columns or columns
    padded = pad(x.abs(), (0, -columns % across, 0, -rows % down))
    return padded.reshape(*leading, -(-rows // down), down, -1, across).amax((-3, -1))


def _numbers(stored: Tensor) -> Tensor:
    """Of e4m3, or of e2m1 pairs. On a CPU a table is several times quicker than a conversion."""
    codes = torch.arange(256, dtype=torch.uint8, device=stored.device)
    if stored.dtype == torch.uint8:
        pairs = torch.stack([codes & 15, codes >> 4], -1).short()
        halves = ((pairs & 7) << 9 | (pairs & 8) << 12).view(torch.float16)  # over 2^14
        table = (halves.float() * 2**14).view(torch.int64)[:, 0]
    else:
        table = codes.view(stored.dtype).float()
    found = table.index_select(0, stored.view(torch.uint8).int().flatten())
    return found.view(stored.shape).view(torch.float32)


def _to_e2m1(x: Tensor) -> Tensor:
    size = x.abs()
    # Steps of a half below 2, of one below 4, and of two beyond. round() takes ties to even.
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    code = torch.where(size < 2, (2 * size).round(), coarse).to(torch.uint8)
    code |= x.signbit().to(torch.uint8) << 3
    return code[..., 0::2] | code[..., 1::2] << 4
