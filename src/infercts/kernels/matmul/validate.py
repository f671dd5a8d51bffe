"""Checks quantised matrices against their formats and each other, without reading them."""

import torch
from torch import Tensor

from infercts.errors import InputError, unknown
from infercts.kernels.arguments import FLOAT_TYPES, HALF_TYPES, Operands, require
from infercts.kernels.device import active_target
from infercts.protocol.matmul import FORMATS, Quantized

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_STORED_AS = {
    "fp32": torch.float32,
    "e8m0": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e2m1": torch.uint8,
}
_SCALE_RULES = "amax", "power-of-two", "given"
_MOST_BATCHES = 65_535  # the second side of a grid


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


def check_product(
    a: Quantized | Tensor, w: Quantized | Tensor, bias: Tensor | None, out: Tensor
) -> None:
    operands = Operands()
    is_batched = isinstance(a, Tensor) and isinstance(w, Tensor) and a.dim() == 3
    batch = "batch, " * is_batched
    check_matrix(operands, "a", a, f"{batch}m, k")
    check_matrix(operands, "w", w, f"{batch}n, k")
    require(a.shape[-1] > 0, "a and w have k = 0")
    if isinstance(a, Tensor):
        if isinstance(w, Tensor):
            require(a.dtype == w.dtype, f"a is {a.dtype}, but w is {w.dtype}")
    elif isinstance(w, Tensor):
        raise InputError(f"a is {a.format}, so w must be quantised too")
    else:
        is_fp8 = FORMATS[a.format].scale == FORMATS[w.format].scale == "fp32"
        require(is_fp8 or a.format == w.format, f"a in {a.format} cannot meet w in {w.format}")
        left, right = a.values.dtype, w.values.dtype
        require(left == right, f"a holds {left}, but w holds {right}")
    halves = (a.dtype,) if isinstance(a, Tensor) else HALF_TYPES
    operands.check("out", out, f"{batch}m, n", (*halves, torch.float32))
    if bias is not None:
        operands.check("bias", bias, "n", FLOAT_TYPES)
    require(
        not is_batched or len(out) <= _MOST_BATCHES, f"a batch may have {_MOST_BATCHES} at most"
    )
    is_a = isinstance(a, Tensor) and out.numel() > 0 and out.data_ptr() == a.data_ptr()
    require(not is_a, "out cannot be a: each row of a is read for every column")


def require_card_has(name: str, dtype: torch.dtype) -> None:
    """Triton's own error speaks of its internal types."""
    is_nvidia = getattr(active_target(), "backend", None) == "cuda"
    require(
        not (is_nvidia and dtype == torch.float8_e4m3fnuz),
        f"{name} holds {dtype}, which only AMD's cards have",
    )
