"""Checks the arguments of `quantize`, and launches its kernels."""

from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import HALF_TYPES, Operands, ceil_div, require, require_runnable
from infercts.kernels.matmul.quantize_kernel import quantize_blocks, quantize_rows
from infercts.kernels.matmul.validate import check_quantized, require_card_has
from infercts.protocol.matmul import FORMATS, Quantized

_TILE_ROWS, _TILE_COLUMNS, _RUN = 2, 1024, 4096
_ELEMENTS_AHEAD = 7 * 2**18  # about what a card's programs load at a time
_REGISTERS = 64  # so that a compute unit holds 32 warps


def quantize(x: Tensor, out: Quantized) -> None:
    """Writes the 16-bit x [M, K] into `out`, in that one's format."""
    operands = Operands()
    operands.check("x", x, "m, k", HALF_TYPES)
    check_quantized(operands, "out", out, "m, k")
    require(
        out.scale_rule != "given" or out.format == "fp8-tensor",
        f"only the scale of fp8-tensor can be given, not those of {out.format}",
    )
    require_runnable(x)
    require_card_has("out", out.values.dtype)
    if not x.numel():
        return
    form, (rows, columns) = FORMATS[out.format], x.shape
    tensors = x, *x.stride(), out.values, *out.values.stride(), out.scales
    in_powers = form.scale == "fp32" and out.scale_rule == "power-of-two"
    if form.columns:
        is_square = form.rows == form.columns
        down, across = (form.columns, form.columns) if is_square else (_TILE_ROWS, _TILE_COLUMNS)
        quantize_blocks[(ceil_div(rows, down) * ceil_div(columns, across),)](
            *tensors, *out.scales.stride(), out.global_scale, rows, columns,
            ceil_div(_ELEMENTS_AHEAD, columns),
            BLOCK=form.columns, IS_SQUARE=is_square, ROWS=down, COLUMNS=across,
            POWER_OF_TWO=in_powers, num_warps=8 if is_square else 2,
            **hopper.launch_options(_REGISTERS),
        )  # fmt: skip
        return
    if form.rows:
        passes = ["both"]
    elif out.scale_rule == "given":
        passes = ["encode"]
    else:
        passes = ["measure", "encode"]
        out.scales.zero_()
    for name in passes:
        quantize_rows[(rows,)](
            *tensors, out.scales.stride(0) if form.rows else 0, columns,
            PASS=name, POWER_OF_TWO=in_powers, COLUMNS=_RUN, num_warps=8,
            **hopper.launch_options(),
        )  # fmt: skip
