"""Checks the arguments of the top-k and top-p filter, and launches it."""

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import Operands, require, require_runnable
from infercts.kernels.tokenwise.filter_kernel import filter_logits
from infercts.kernels.tokenwise.launching import strided

_MOST_WIDTH = 2**24  # logits are counted in fp32
_TILE = {"BLOCK": 4096, "num_warps": 16}  # a larger block spills on SM12


def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """Set to -inf what lies outside each row's k best, and then outside their nucleus of mass p."""
    operands = Operands()
    operands.check("logits", logits, "tokens, vocabulary", (torch.float32,))
    if k is not None:
        operands.check("k", k, "tokens", (torch.int32,))
    if p is not None:
        operands.check("p", p, "tokens", (torch.float32,))
    tokens, width = logits.shape
    require(width <= _MOST_WIDTH, f"rows have {width:,} logits, and the limit is {_MOST_WIDTH:,}")
    require_runnable(logits)
    if logits.numel() and (k is not None or p is not None):
        filter_logits[(tokens,)](*strided(logits, k, p), width, **_TILE, **hopper.launch_options())
