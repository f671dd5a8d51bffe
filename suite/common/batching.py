"""How an engine lays requests out in a batch: idle ones among them, and padding behind."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.stage import Stage
from infercts.protocol import Condition
from suite.common.drawing import Draws

Requests = tuple[tuple[int, int], ...]  # each is (new tokens, tokens with those included)


def int32(values: Iterable[Any]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def starts_of(lengths: Iterable[int]) -> Tensor:
    return int32([0, *accumulate(lengths)])


def request_ids(stage: Stage, count: int) -> list[int | None]:
    """For each request of the batch, its number in the case, or None if it is an idle one."""
    ids: list[int | None] = list(range(count))
    if Condition.EMPTY_REQUESTS in stage:
        middle = (count + 1) // 2
        ids = [None, *ids[:middle], None, None, *ids[middle:]]
    return [*ids, None, None] if Condition.PADDING in stage else ids


def padding_rows(stage: Stage, draws: Draws) -> int:
    # With 5, a decode batch has as many rows as requests, though not one each.
    return draws.python.choice([3, 5]) if Condition.PADDING in stage else 0


def placing(case: Any, name: str) -> dict[str, bool]:
    """The stage's options for one tensor of a case that has the fields `far` and `contiguous`."""
    return {"far": case.far == name, "contiguous": case.contiguous == name}


def locate_row(requests: Requests, row: int, offset: int = 0) -> str:
    """For a failure's message. `offset` is added to positions."""
    for request, (new, end) in enumerate(requests):
        if row < new:
            return f"request {request}, position {offset + end - new + row}"
        row -= new
    return "a padding row"


def cut_to(longest: int, requests: Sequence[tuple[int, int]]) -> Requests:
    return tuple((min(new, longest), min(end, longest)) for new, end in requests)
