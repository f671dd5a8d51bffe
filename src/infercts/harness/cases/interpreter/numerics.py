"""Corrects the interpreter's silent errors in bf16 and fp8.

It keeps those types as unsigned integers. Left alone, it adds, compares and multiplies the bit
patterns, truncates where it should round, and misreads subnormals and NaN. Here each operation
decodes to fp32, computes, and rounds once, with torch doing the conversions.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

_CODED = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def _is_coded(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _CODED


@functools.cache
def _values_by_code(name: str) -> NDArray[np.float32]:
    dtype = _CODED[name]
    codes = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(codes).view(dtype).float().numpy()


def decode(value: Any) -> Any:
    if not _is_coded(value):
        return value
    return TensorHandle(_values_by_code(value.dtype.scalar.name)[value.data], tl.float32)


def _encode(data: NDArray[Any], target: Any, toward_zero: bool = False) -> Any:
    dtype = _CODED.get(target.name, torch.float16)
    exact = torch.from_numpy(np.array(data, dtype=np.float32, order="C"))
    if dtype.itemsize == 1:  # GPUs saturate to fp8
        exact = exact.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    rounded = exact.to(dtype)
    codes = rounded.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    if toward_zero:
        codes = codes - (rounded.float().abs() > exact.abs()).to(codes.dtype)
        if dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):  # their "-0" is NaN
            codes = codes.masked_fill((codes == 0x80) & ~exact.isnan(), 0)
    return TensorHandle(codes.numpy().view(_get_np_dtype(target)), target)


def _convert(source: Any, target: Any, toward_zero: bool = False) -> Any:
    data = decode(source).data
    if target.name in _CODED or (toward_zero and target.name == "fp16"):
        return _encode(data, target, toward_zero)
    return TensorHandle(data.astype(_get_np_dtype(target)), target)


def _in_fp32(operation: Callable[..., Any], typed_by: int) -> Callable[..., Any]:
    """`operation` on decoded operands. Its result has the type of operand `typed_by`."""

    def corrected(builder: Any, *args: Any) -> Any:
        if not any(map(_is_coded, args)):
            return operation(builder, *args)
        result, like = operation(builder, *map(decode, args)), args[typed_by]
        if result.data.dtype == np.bool_ or not _is_coded(like):
            return result
        return _encode(result.data, like.dtype.scalar)

    return corrected


def _retyped(tensor: Any, handle: Any) -> Any:
    is_block = tensor.type.is_block()
    return tl.tensor(
        handle, tl.block_type(handle.dtype, tensor.shape) if is_block else handle.dtype
    )


def _reduced_in_fp32(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """The same for reductions and scans, which take tensors and may return indices too."""

    def corrected(reducer: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_coded(tensor.handle):
            return reduction(reducer, tensor, *args, **kwargs)

        def narrowed(result: Any) -> Any:
            if result.dtype != tl.float32:
                return result
            return _retyped(result, _encode(result.handle.data, tensor.dtype))

        wide = _retyped(tensor, decode(tensor.handle))
        results = reduction(reducer, wide, *args, **kwargs)
        if isinstance(results, list | tuple):
            return tuple(map(narrowed, results))
        return narrowed(results)

    return corrected


def install(interpreter: ModuleType) -> None:
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = lambda _, source, target: _convert(source, target.scalar)
    builder.create_fp_to_fp = lambda _, source, target, rounding: _convert(
        source, target.scalar, toward_zero=rounding == interpreter._ir.ROUNDING_MODE.RTZ
    )
    builder.get_bf16 = lambda _, value: _encode(np.array([value]), tl.bfloat16)
    # On a GPU these pass over NaN. Triton 3.6's interpreter spreads it.
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    # Triton 3.6 cannot name the fnuz types at all.
    patch_core = interpreter._patch_lang_core

    def with_fnuz(language: ModuleType, scope: Any) -> None:
        patch_core(language, scope)
        to_ir = tl.dtype.to_ir
        scope.set_attr(
            tl.dtype, "to_ir", lambda self, b: self if self.name in _CODED else to_ir(self, b)
        )

    interpreter._patch_lang_core = with_fnuz  # type: ignore[attr-defined]

    arithmetic = ("unary_op", 0), ("binary_op", 0), ("create_clampf", 0), ("create_fma", 2)
    for name, typed_by in (*arithmetic, ("create_dot", 2)):
        setattr(builder, name, _in_fp32(getattr(builder, name), typed_by))

    reductions = ("ReduceOps", "sum"), ("ReduceOps", "min_max")
    for owner, name in (*reductions, ("ScanOps", "cumsum"), ("ScanOps", "cumprod")):
        reducer = getattr(interpreter, owner)
        setattr(reducer, name, _reduced_in_fp32(getattr(reducer, name)))
