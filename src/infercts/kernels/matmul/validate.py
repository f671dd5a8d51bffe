"""Checks a quantised matrix against its format, without reading it."""

import torch
from torch import Tensor

from infercts.errors import InputError, unknown
from infercts.kernels.arguments import HALF_TYPES, Operands, require
from infercts.protocol.matmul import FORMATS, Quantized

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_STORED_AS = {
    "fp32": torch.float32,
    "e8m0": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e2m1": torch.uint8,
}
_SCALE_RULES = "amax", "power-of-two", "given"


def check_quantized(operands: Operands, name: str, matrix: Quantized, dims: str) -> None:
    """`dims` names the dimensions in elements, as in "experts, n, k"."""
    if not isinstance(matrix, Quantized):
        raise InputError(f"{name} must be a Quantized, not {type(matrix).__name__}")
    if not isinstance(matrix.format, str) or matrix.format not in FORMATS:
        raise InputError(f"{name} has an {unknown('format', str(matrix.format), FORMATS)}")
    if matrix.scale_rule not in _SCALE_RULES:
        raise InputError(
            f"{name} has an {unknown('scale_rule', str(matrix.scale_rule), _SCALE_RULES)}"
        )
    form, (*leading, down, across) = FORMATS[matrix.format], dims.split(", ")
    elements = FP8_TYPES if form.scale == "fp32" else (_STORED_AS[form.element],)
    stored = ", ".join([*leading, down, f"bytes in a row of {name}"])
    operands.check(f"{name}.values", matrix.values, stored, elements)
    in_elements = matrix.values.new_empty(()).expand(matrix.shape)
    operands.check(name, in_elements, dims, elements)
    rows, columns = matrix.shape[-2:]
    if form.scale != "fp32" and form.columns and columns % form.columns:
        raise InputError(
            f"{name} has {across} = {columns}, not the multiple of {form.columns} "
            f"that {matrix.format} needs"
        )
    blocks = ", ".join([*leading, f"blocks down {name}", f"blocks across {name}"])
    operands.check(f"{name}.scales", matrix.scales, blocks, (_STORED_AS[form.scale],))
    if matrix.scales.shape[-2:] != (wanted := form.scale_shape(rows, columns)):
        raise InputError(
            f"{name}.scales has shape {list(matrix.scales.shape)}, but {rows} x {columns} "
            f"elements in {matrix.format} need {[*matrix.shape[:-2], *wanted]}"
        )
    whole = matrix.global_scale
    if matrix.format != "nvfp4":
        require(whole is None, f"{name} has a global_scale, which only nvfp4 takes")
    elif not isinstance(whole, Tensor) or whole.shape != matrix.shape[:-2]:
        shape = list(matrix.shape[:-2])
        raise InputError(f"{name} is nvfp4, so its global_scale must be a tensor of shape {shape}")
    else:
        flat = ", ".join([f"one scale of {name}", *leading])
        operands.check(f"{name}.global_scale", whole[None], flat, (torch.float32,))


def check_matrix(operands: Operands, name: str, matrix: Quantized | Tensor, dims: str) -> None:
    """A 16-bit tensor or a quantised one."""
    if isinstance(matrix, Tensor):
        operands.check(name, matrix, dims, HALF_TYPES)
    else:
        check_quantized(operands, name, matrix, dims)
