"""Checks and arithmetic that the kernel wrappers share. None of them reads a tensor's contents."""

import os
from collections.abc import Collection
from numbers import Integral

import torch
from torch import Tensor

from infercts.errors import InputError

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
INDEX_TYPES = (torch.int32, torch.int64)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The least power of two that is n or more."""
    return 1 << max(n - 1, 0).bit_length()


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise InputError(problem)


def require_count(name: str, value: int, least: int = 0) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


class Operands:
    """Checks one call's tensors against each other: a size with one name has one value."""

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[int, str]] = {}
        self._first: tuple[torch.device, str] | None = None

    def check(self, name: str, tensor: Tensor, dims: str, dtypes: Collection[torch.dtype]) -> None:
        """`dims` names each dimension, as in "tokens, heads"."""
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
        names = dims.split(", ")
        if tensor.dim() != len(names):
            raise InputError(f"{name} must have shape [{dims}], not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(str(dtype) for dtype in dtypes)
            raise InputError(f"{name} must have dtype {wanted}, not {tensor.dtype}")
        for dim, size in zip(names, tensor.shape, strict=True):
            expected, source = self._sizes.setdefault(dim, (size, name))
            if size != expected:
                raise InputError(f"{name} has {dim} = {size}, but {source} has {expected}")
        device, source = self._first = self._first or (tensor.device, name)
        if tensor.device != device:
            raise InputError(f"{name} is on {tensor.device}, but {source} is on {device}")


def require_runnable(tensor: Tensor) -> None:
    """Triton's own error for CPU tensors speaks of drivers or pointers."""
    if tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1":
        return
    from triton.runtime import driver

    try:
        driver.active.get_current_target()  # answers with a GPU, and while cross-compiling
    except RuntimeError:
        raise InputError(
            "the kernels need a GPU, and there is none; without one they run only inside the "
            "suite, under its interpreter"
        ) from None
