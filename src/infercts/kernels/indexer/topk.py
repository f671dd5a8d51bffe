"""Launches top-k."""

import torch
from torch import Tensor

from infercts.kernels.arguments import (
    Operands,
    ceil_div,
    power_of_two_above,
    require,
    require_runnable,
)
from infercts.kernels.indexer.topk_kernel import select
from infercts.kernels.indexer.validate import INT32, require_k

_LEAST_TILE, _MOST_TILE = 32, 8192  # scores of one row in registers
_PROGRAM_SCORES = 2048  # narrow rows share a program, up to so many
_WARP_SCORES, _MOST_WARPS = 256, 16
_SCORES_IN_FLIGHT = 16384  # of one program, while it deals a long row
_MOST_WIDTH = 2**30


def topk(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
    """The columns of the k best of logits[row, :lengths[row]], in any order, then -1."""
    operands = Operands()
    operands.check("logits", logits, "rows, width", (torch.float32,))
    operands.check("lengths", lengths, "rows", INT32)
    operands.check("out", out, "rows, k", INT32)
    require_k(out.shape[1])
    require(logits.shape[1] <= _MOST_WIDTH, f"rows may be {_MOST_WIDTH:,} wide at most")
    require_runnable(logits)
    launch_topk(logits, lengths, out)


def launch_topk(
    logits: Tensor,
    lengths: Tensor,
    out: Tensor,
    *,
    per_score: int = 1,
    masked: bool = False,
    starts: Tensor | None = None,
    block: int = 1,
) -> None:
    (rows, width), k = logits.shape, out.shape[1]
    if not rows or not k:
        return
    wide_k = power_of_two_above(k)
    tile = _tile(width, wide_k)
    together = max(1, _PROGRAM_SCORES // tile)
    warps = min(together * tile // _WARP_SCORES, _MOST_WARPS)
    select[(ceil_div(rows, together),)](
        logits, *logits.stride(), lengths, *lengths.stride(), out, *out.stride(),
        starts, 0 if starts is None else starts.stride(0), rows, k,
        PER_SCORE=per_score, BLOCK=block, MASKED=masked, DEALT=width > tile,
        ROWS=together, TILE=tile, WIDE_K=wide_k, LOADS=min(4, _SCORES_IN_FLIGHT // tile),
        LANES=min(tile, 32 * warps), num_warps=warps,
    )  # fmt: skip


def _tile(width: int, wide_k: int) -> int:
    """The whole row if it fits. Else the least that deals it in two rounds, if that fits."""
    most = max(_MOST_TILE, 2 * wide_k)
    if width <= most:
        return max(power_of_two_above(width), _LEAST_TILE)
    return min(most, max(power_of_two_above(int((width * wide_k) ** 0.5)), _PROGRAM_SCORES))
