"""The short causal convolution of one request, and the metadata of a batch."""

import torch
from torch import Tensor

from reference.rounding import FP32_STEP, after_rounding

_STEEPEST_SILU = 1.1


def after_silu(x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU of x, and the error of an fp32 one whose argument is within `error` of x."""
    activated = x * x.sigmoid()
    # A fast exp errs in proportion to its argument, and underflows below -87.
    error = _STEEPEST_SILU * error + (8 + 2 * x.abs()) * FP32_STEP * activated.abs()
    return activated, error + torch.where(x < -87, activated.abs(), 0)


def convolution(
    x: Tensor, weight: Tensor, dtype: torch.dtype, silu: bool, residual: bool
) -> tuple[Tensor, Tensor]:
    """The exact output for a whole request, and how far from it a `dtype` result may be.

    All is float64: x [L, C] from position 0 on, and weight [C, taps].
    """
    taps = weight.shape[1]
    history = torch.cat([x.new_zeros(taps - 1, x.shape[1]), x])
    terms = torch.stack([history[tap : tap + len(x)] for tap in range(taps)], -1) * weight
    out = terms.sum(-1)
    error = taps * FP32_STEP * terms.abs().sum(-1)
    if silu:
        out, error = after_silu(out, error)
    if residual:
        error += FP32_STEP * (out.abs() + x.abs())
        out = out + x
    return out, after_rounding(out, error, dtype)


def sequence_metadata(starts: Tensor, padded: int) -> tuple[Tensor, Tensor]:
    """Each token's request and that request's first row, then zeros up to `padded`."""
    tokens = torch.arange(int(starts[-1]), dtype=starts.dtype)
    request = torch.searchsorted(starts[:-1].contiguous(), tokens, right=True) - 1
    zeros = starts.new_zeros(padded - len(tokens))
    return torch.cat([request.to(starts.dtype), zeros]), torch.cat([starts[request], zeros])
