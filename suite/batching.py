"""How an engine lays requests out: idle ones among them, padding behind, pages anywhere."""

import math
from itertools import accumulate

import torch

from infercts.protocol import Condition

_LEAST_POOL = 16  # keeps a page stride below 2^31, where a kernel's 32-bit product can wrap
_TABLE_TOKENS = 128  # engines round a block table up to this, and kernels rely on it


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def starts_of(lengths):
    return int32([0, *accumulate(lengths)])


def seat_requests(stage, count):
    """A batch's rows: each a request's number, or None for one with no tokens."""
    seats = list(range(count))
    if Condition.EMPTY_REQUESTS in stage:
        middle = (count + 1) // 2
        seats = [None, *seats[:middle], None, None, *seats[middle:]]
    return [*seats, None, None] if Condition.PADDING in stage else seats


def padding_rows(stage, draws):
    # With 5, a decode batch has as many rows as requests, though not one each.
    return draws.python.choice([3, 5]) if Condition.PADDING in stage else 0


def placing(case, name):
    """The stage's options for one of a case's tensors."""
    return {"far": case.far == name, "contiguous": case.contiguous == name}


def assign_pages(stage, draws, spans, page_size):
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


def share_first_pages(table, seats, count):
    """Every real request's first pages become those of the first one."""
    live = [row for row, seat in enumerate(seats) if seat is not None]
    table[live, :count] = table[live[0], :count].clone()


def locate_positions(table_row, span, page_size):
    """The page and the slot in it of each position."""
    position = torch.arange(span.start, span.stop)
    return table_row[position // page_size].long(), position % page_size
