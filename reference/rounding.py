"""What rounding to a floating-point type can cost."""

import torch
from torch import Tensor

# One fp32 operation, rounded in either direction: matrix units truncate.
FP32_STEP = 2.0**-23
# GPUs may flush anything smaller to zero.
FP32_TINY = 2.0**-126


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def after_rounding(exact: Tensor, error: Tensor, dtype: torch.dtype) -> Tensor:
    """The bound on a value that is within `error` of `exact`, once rounded to nearest in dtype."""
    largest = (exact.abs() + error).clamp(min=torch.finfo(dtype).smallest_normal)
    half_step = largest.log2().floor().exp2() * unit_roundoff(dtype)
    return error + half_step + FP32_TINY
