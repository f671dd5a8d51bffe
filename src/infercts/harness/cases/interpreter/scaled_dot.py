"""tl.dot_scaled, exact up to one rounding.

Triton 3.6's interpreter has none, and later ones read NVFP4's scales as e8m0.
"""

from types import ModuleType
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

from infercts.harness.cases.interpreter.numerics import decode

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def _unpacked(codes: NDArray[Any]) -> NDArray[Any]:
    return np.take(_E2M1, np.stack([codes & 15, codes >> 4], -1)).reshape(*codes.shape[:-1], -1)


def _operand(rows: NDArray[Any], scales: Any, kind: Any, packed_along_k: bool) -> NDArray[Any]:
    """Float64 [..., rows, K]."""
    if kind.name == "E2M1":
        rows = (
            _unpacked(rows) if packed_along_k else _unpacked(rows.swapaxes(-1, -2)).swapaxes(-1, -2)
        )
    if scales is not None:
        factors = decode(scales).data
        if factors.dtype.itemsize == 1:  # e8m0
            exponents = factors.view(np.uint8)
            factors = np.where(exponents == 255, np.nan, np.exp2(exponents - 127.0))
        rows = rows * factors.repeat(rows.shape[-1] // factors.shape[-1], -1)
    return rows.astype(np.float64)


def _multiply(_: Any, *arguments: Any) -> Any:
    lhs, lhs_scales, lhs_kind, rhs, rhs_scales, rhs_kind, _, lhs_pack, rhs_pack, total = arguments
    left = _operand(decode(lhs).data, lhs_scales, lhs_kind, lhs_pack)
    right = _operand(decode(rhs).data.swapaxes(-1, -2), rhs_scales, rhs_kind, rhs_pack)
    return TensorHandle((left @ right.swapaxes(-1, -2) + total.data).astype(np.float32), tl.float32)


def install(interpreter: ModuleType) -> None:
    builder, semantic = interpreter.InterpreterBuilder, interpreter.TritonSemantic
    dot_scaled = semantic.dot_scaled

    def with_constant_formats(self: Any, *arguments: Any) -> Any:
        return dot_scaled(self, *(tl.constexpr(x) if isinstance(x, str) else x for x in arguments))

    if not hasattr(builder, "create_dot_scaled"):
        semantic.dot_scaled = with_constant_formats
    builder.create_dot_scaled = _multiply
