"""Launches top-k."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    Operands,
    ceil_div,
    power_of_two_above,
    require,
    require_runnable,
)
from infercts.kernels.device import is_cdna, warp_size
from infercts.kernels.indexer.topk_kernel import select, shortlist
from infercts.kernels.indexer.validate import INT32, require_k

_LEAST_TILE, _MOST_TILE = 32, 8192  # scores of one row in registers
_PROGRAM_SCORES = 2048  # narrow rows share a program, up to so many
_WARP_SCORES, _MOST_WARPS = 512, 16
_RUN, _LOADS = 2, 2  # in dealing: neighbours in one load, and a pile's loads in flight
_SLICE_WARPS, _LANE_SCORES = 4, 16
_LISTED_FOR_EACH, _LEAST_LISTED = 4, 32  # for each of the k best; and by each slice
_MOST_LISTED_ROWS = 64  # more rows fill the card by themselves
_DEALING_REGISTERS = 128  # so that two programs share a unit, and take turns at memory
_MOST_WIDTH = 2**29
_FILLED_AT_ONCE, _SLICES_AT_ONCE = 512, 32  # so that one build serves many k, and many widths


@dataclass(frozen=True)
class _Cutting:
    tile: int
    slices: int = 0  # with a shortlist each

    @property
    def list_words(self) -> int:
        return self.slices and self.tile + self.slices


def _slice_lanes() -> int:
    return warp_size() * _SLICE_WARPS


def _cutting(rows: int, width: int, k: int) -> _Cutting:
    wide_k = power_of_two_above(k)
    most = max(_MOST_TILE, 2 * wide_k)
    if width <= max(most, min(2 * _MOST_TILE, 8 * wide_k)):  # cutting it down would gain little
        return _Cutting(max(power_of_two_above(width), _LEAST_TILE))
    slices = power_of_two_above(ceil_div(width, _slice_lanes() * _LANE_SCORES))
    listed = max(_LISTED_FOR_EACH * wide_k, _LEAST_LISTED * slices, _PROGRAM_SCORES)
    if rows <= _MOST_LISTED_ROWS and listed <= _MOST_TILE:
        return _Cutting(listed, slices)
    one_deal = power_of_two_above(int((width * wide_k) ** 0.5))
    return _Cutting(min(most, max(one_deal, _PROGRAM_SCORES)))


def most_list_words(rows: int, width: int) -> int:
    """The 32-bit words of scratch that serve for any k, and for fewer or narrower rows too."""
    words = _MOST_TILE + _MOST_TILE // _LEAST_LISTED
    return min(rows, _MOST_LISTED_ROWS) * words if width > _MOST_TILE else 0


def topk(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
    """The columns of the k best of logits[row, :lengths[row]], in any order, then -1."""
    operands = Operands()
    operands.check("logits", logits, "rows, width", (torch.float32,))
    operands.check("lengths", lengths, "rows", INT32)
    operands.check("out", out, "rows, k", INT32)
    require_k(out.shape[1])
    require(logits.shape[1] <= _MOST_WIDTH, f"rows may be {_MOST_WIDTH:,} wide at most")
    require_runnable(logits)
    rows, width = logits.shape
    words = rows * _cutting(rows, width, out.shape[1]).list_words
    launch_topk(logits, lengths, out, out.new_empty(words))


def launch_topk(
    logits: Tensor,
    lengths: Tensor,
    out: Tensor,
    lists: Tensor,
    *,
    per_score: int = 1,
    masked: bool = False,
    starts: Tensor | None = None,
    block: int = 1,
) -> None:
    """`per_score` and `block` are powers of two."""
    (rows, width), k = logits.shape, out.shape[1]
    if not rows or not k:
        return
    wide_k, cutting = power_of_two_above(k), _cutting(rows, width, k)
    tile, slices = cutting.tile, cutting.slices
    listing = (
        lengths,
        *lengths.stride(),
        per_score.bit_length() - 1,
        lists.view(torch.int32) if slices else None,
        cutting.list_words,
    )
    if slices:
        shortlist[(rows * slices,)](
            logits, *logits.stride(), *listing,
            TILE=tile, SLICES=slices, SLICE=_slice_lanes() * _LANE_SCORES, LANES=_slice_lanes(),
            num_warps=_SLICE_WARPS, **hopper.launch_options(),
        )  # fmt: skip

    together, deals = max(1, _PROGRAM_SCORES // tile), _deals(width, tile, wide_k)
    run, loads = (_RUN, _LOADS) if deals and tile < _MOST_TILE else (1, 1)  # registers allowing
    warps = min(together * tile // _WARP_SCORES, _MOST_WARPS if deals else _MOST_WARPS // 2)
    registers = _DEALING_REGISTERS if deals and not slices else None
    row_stride, column_stride = logits.stride()
    whole_runs = row_stride % run == 0
    gathering = starts, 0 if starts is None else starts.stride(0), block.bit_length() - 1
    filled = min(tile, _FILLED_AT_ONCE) if together > 1 else max(wide_k, _FILLED_AT_ONCE)
    select[(ceil_div(rows, together),)](
        logits, row_stride // run if whole_runs else row_stride, column_stride, *listing, slices,
        out, *out.stride(), *gathering, rows, width, k,
        TILE=tile, WIDE_SLICES=max(slices, _SLICES_AT_ONCE), MASKED=masked, ROWS=together,
        WIDE_K=wide_k if deals else filled,
        DEALS=deals, RUN=run, WHOLE_RUNS=whole_runs,
        LOADS=loads, LANES=min(tile, warp_size() * warps), CDNA=is_cdna(),
        num_warps=warps, **hopper.launch_options(registers),
    )  # fmt: skip


def _deals(width: int, tile: int, wide_k: int) -> int:
    """Each leaves `wide_k` of a tile's piles."""
    return 0 if width <= tile else 1 + _deals(ceil_div(width, tile // wide_k), tile, wide_k)
