"""What every family's planner is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from infercts.targets import Target

Allocator: TypeAlias = Callable[[Sequence[int], "dtype"], "Tensor"]


@dataclass(frozen=True)
class Planning:
    """What a backend's planner is given, once a step."""

    target: Target  # the hardware to plan for
    workspace: Allocator  # (shape, dtype) to dirty memory, at the same address in every step
    # The rest is what the case would like, or None. A backend may ignore all of it.
    splits: int | None = None  # segments of attention, or slices of a row's logits
    logits_budget: int | None = None  # bytes of logits that a prefill launch may hold
    chunk_starts: tuple[int, ...] | None = None  # the rows at which prefill chunks begin
    gather: bool | None = None  # whether consumers gather their candidates, or mask the rest
    gather_rows: int | None = None  # the most rows in a prefill's gather launch
