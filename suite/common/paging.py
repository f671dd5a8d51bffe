"""How an engine lays a paged cache out: pages anywhere, in a pool with gaps or a huge one."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.memory import Layout, first_far_page
from infercts.harness.cases.stage import Stage
from infercts.protocol import Condition
from suite.common.batching import int32
from suite.common.drawing import Draws

_LEAST_POOL = 16  # keeps a page stride below 2^31, where a kernel's 32-bit product can wrap
_TABLE_TOKENS = 128  # engines round a block table up to this, and kernels rely on it


def pool_layout(stage: Stage, page: Tensor, far: bool, first_page: int, **gaps: Any) -> Layout:
    """Its `first_row` must be added to page numbers. `gaps` are fields for a strided pool."""
    far = far and Condition.HUGE_OFFSETS in stage and not first_page
    if Condition.STRIDED_CACHE in stage:
        return Layout(far=far, first_row=first_page, **gaps)
    return Layout(first_row=first_far_page(page) if far else first_page)


def assign_pages(
    stage: Stage, draws: Draws, spans: Sequence[range], page_size: int
) -> tuple[Tensor, int]:
    """A block table, and the size of its pool. `spans` are the positions that each row needs.

    Every other entry names one page that nobody owns, as an engine's freed entries do.
    """
    needs = [range(span.start // page_size, math.ceil(span.stop / page_size)) for span in spans]
    needs = [need if span else range(0) for need, span in zip(needs, spans, strict=True)]
    live = sum(map(len, needs))
    pool = max(live + 3, _LEAST_POOL)
    # The pool's last page is always live: it has the largest offset.
    unowned, pages = 0, list(range(pool - live, pool))
    if Condition.SHUFFLED_PAGES in stage and live:
        others = draws.python.sample(range(1, pool - 1), pool - 2)
        # Kernels go wrong both by reading page 0 in place of nothing, and by taking it for nothing.
        if draws.python.random() < 0.5:
            unowned, others = others[0], [0, *others[1:]]
        pages = draws.python.sample([pool - 1, *others[: live - 1]], live)

    longest = max([1, *(span.stop for span in spans)])
    if Condition.PADDING in stage:
        longest += _TABLE_TOKENS
    covered = math.ceil(longest / _TABLE_TOKENS) * _TABLE_TOKENS
    width = math.ceil(covered / page_size)
    table = torch.full((len(spans), width), unowned, dtype=torch.int32)
    for row, need, end in zip(table, needs, accumulate(map(len, needs)), strict=True):
        row[need.start : need.stop] = int32(pages[end - len(need) : end])
    return table, pool


def share_first_pages(table: Tensor, ids: Sequence[int | None], count: int) -> None:
    """Every real request's first pages become those of the first one."""
    live = [row for row, request in enumerate(ids) if request is not None]
    table[live, :count] = table[live[0], :count].clone()


def locate_positions(table_row: Tensor, span: range, page_size: int) -> tuple[Tensor, Tensor]:
    """The page and the slot in it of each position."""
    position = torch.arange(span.start, span.stop)
    return table_row[position // page_size].long(), position % page_size
