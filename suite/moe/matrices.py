"""The experts' matrices [E, N, K] in each format: random ones, and ones of small integers."""

import torch

from infercts.protocol.matmul import FORMATS, UNQUANTIZED, Quantized
from reference import quantized as oracle

_MOST_INTEGER = 4


def random_matrices(draws, case, fp8, shape, size, *, every_code=False):
    """Their largest elements are of about this size. `draws` may be on the host or on a device."""
    if case.format == UNQUANTIZED:
        return draws.normal(*shape).mul_(size / 3).to(getattr(torch, case.dtype))
    form, (experts, rows, columns) = FORMATS[case.format], shape
    blocks = experts, *form.scale_shape(rows, columns)
    values = draws.bytes(0, 256, experts, rows, columns // form.per_byte)
    if form.element == "e4m3":
        if not every_code:
            values |= 0x60  # the four largest exponents
        # Neither kind of e4m3 has NaN here then.
        values.masked_fill_((values & 0x7F == 0x7F) | (values == 0x80), 0x71)
        values = values.view(fp8)
    scale = 2.0 ** torch.tensor(size / (6 if form.per_byte == 2 else 256)).log2().round().item()
    if form.scale == "e8m0":
        exponent = int(oracle.stored_scales(torch.tensor(scale), case.format))
        return Quantized(values, draws.bytes(exponent - 2, exponent + 1, *blocks), case.format)
    if form.scale == "e4m3":  # most from 16 to 448
        scales = draws.bytes(0x58, 0x7F, *blocks)
        if every_code:
            least = (0, 8) if case.subnormal_scales else (8, 0x58)
            scales = torch.where(
                draws.bytes(0, 8, *blocks) > 0, scales, draws.bytes(*least, *blocks)
            )
        whole = (draws.bytes(100, 250, experts).float() / 173) * scale / 256
        return Quantized(values, scales.view(torch.float8_e4m3fn), case.format, whole)
    scales = scale * torch.exp2(-draws.bytes(0, 3, *blocks).float())
    if case.any_scales:
        scales *= (draws.bytes(0, 256, *blocks).float() + 300) / 431
    return Quantized(values, scales, case.format, scale_rule=_rule(case))


def _rule(case):
    return "amax" if case.any_scales else "power-of-two"


def one_in_each_row(draws, matrices):
    """All other elements become 0. Neighbouring rows keep different columns."""
    experts, rows, columns = matrices.shape
    kept = torch.stack([draws.permutation(columns) for _ in range(experts)])
    kept = kept[:, torch.arange(rows) % columns, None]
    if isinstance(matrices, torch.Tensor):
        return torch.zeros_like(matrices).scatter_(2, kept, matrices.gather(2, kept))
    codes, per_byte = matrices.values.view(torch.uint8), FORMATS[matrices.format].per_byte
    own = codes.gather(2, kept // per_byte)
    if per_byte == 2:
        own &= (15 << kept % 2 * 4).to(torch.uint8)
    codes.zero_().scatter_(2, kept // per_byte, own)
    return matrices


def integer_matrices(draws, case, fp8, integers, units):
    """int8 [E, N, K] up to 4 in size, times a power of two for each row, under unequal scales."""
    if case.format == UNQUANTIZED:
        return integers.to(getattr(torch, case.dtype)).mul_(units[:, None])
    form, (experts, rows, columns) = FORMATS[case.format], integers.shape
    blocks = experts, *form.scale_shape(rows, columns)
    if form.element == "e2m1":
        # A block's scale is its row's unit, or twice that.
        levels = draws.bytes(0, 2, *blocks).to(torch.int8)
        scales, whole = units[:, None] * (1 + levels), None
        if form.scale == "e4m3":
            whole = units.max() * torch.exp2(-draws.bytes(1, 7, experts).float())
            scales = scales / whole[:, None, None]
        halves = torch.unflatten(integers, 2, (blocks[2], -1)) * (2 - levels[..., None])
        codes = _e2m1_codes(halves.flatten(2))
        values = codes[..., 0::2] + 16 * codes[..., 1::2]
        return Quantized(values, oracle.stored_scales(scales, case.format), case.format, whole)
    # Rows of any unit may share a block, and e4m3 has the range for that.
    scales = units.max().item() * torch.exp2(-draws.bytes(1, 6, *blocks).float())
    values = torch.empty(integers.shape, dtype=fp8)
    for expert in range(experts):
        divisors = oracle.spread(scales[expert], case.format, rows, columns)
        values[expert] = integers[expert] * units[:, None].float() / divisors
    return Quantized(values, scales, case.format, scale_rule=_rule(case))


def _e2m1_codes(halves):
    """Of 0 to 4, 6 or 8 halves, with either sign."""
    size = halves.abs()
    return (torch.minimum(size, size // 2 + 2) | halves >> 4 & 8).view(torch.uint8)
