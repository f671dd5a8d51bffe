"""Plans for split-K attention, and the 16/64 segment policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, power_of_two_above, require_count
from infercts.targets import Target

if TYPE_CHECKING:
    from infercts.protocol import Allocator

_FEW_SEGMENTS, _MANY_SEGMENTS = 16, 64
_FOLD = _MANY_SEGMENTS // _FEW_SEGMENTS
_FILLING_PROGRAMS_PER_UNIT = {"sm_120": 1, "gfx942": 2}  # other cards always get 16 segments
_MOST_SPLIT_PROGRAMS = 128
_MOST_SPLIT_QUERY, _MOST_SPLIT_DIFFKV_QUERY = 8, 16


@dataclass(frozen=True)
class Scratch:
    """Each segment's partial result. Rows are query tokens, not requests."""

    output: Tensor  # fp32 [rows, Hq, segments, Dv rounded up to a power of two], unnormalised
    maximum: Tensor  # fp32 [rows, Hq, segments], in units of log2
    exp_sum: Tensor  # likewise shaped

    @classmethod
    def allocate(
        cls, allocator: Allocator, rows: int, heads: int, segments: int, v_size: int
    ) -> Scratch:
        require_count("segments", segments, least=1)
        shape = (rows, heads, segments)
        shapes = (*shape, power_of_two_above(v_size)), shape, shape
        return cls(*(allocator(shape, torch.float32) for shape in shapes))

    @property
    def rows(self) -> int:
        return self.maximum.shape[0]

    @property
    def segments(self) -> int:
        return self.maximum.shape[2]

    def folded(self, factor: int) -> Scratch:
        """The same memory with `factor` times the rows, and that many times fewer segments."""
        shape = (self.rows * factor, self.maximum.shape[1], self.segments // factor)
        parts = self.output, self.maximum, self.exp_sum
        return Scratch(*(part.view(*shape, *part.shape[3:]) for part in parts))


@dataclass(frozen=True)
class Plan:
    """How one step runs. The kernel takes any number of segments."""

    target: Target | None = None  # None for tiles that fit every target
    scratch: Scratch | None = None  # None for one pass
    # Equal shares of all keys, in place of segments. The scratch then has two segments a share,
    # and a row for each token of the longest query.
    shares: int | None = None
    # int32 [1], from which programs draw further jobs. It is 0 before and after each launch.
    tickets: Tensor | None = None
    rounds: int = 1  # how many times the shares fill the card
    small_tiles: bool = False


def most_requests_with_64_segments(target: Target, kv_heads: int) -> int:
    """Up to this many, 16 segments give too few programs to fill the card."""
    filling = _FILLING_PROGRAMS_PER_UNIT.get(target.arch, 0) * target.compute_units
    return max(filling - 1, 0) // (_FEW_SEGMENTS * kv_heads)


class SegmentPlanner:
    """The segment policy: 16 segments, or 64 where 16 would underfill an SM12.0 or CDNA3 card.

    All scratch is allocated here, once. Steps get views of it.
    """

    def __init__(
        self,
        target: Target,
        allocator: Allocator,
        *,
        query_heads: int,
        kv_heads: int,
        k_size: int,
        v_size: int,
        max_requests: int,
        drafts: int = 0,
        parallel_drafting: bool = False,
        capture_sizes: Sequence[int] = (),
    ) -> None:
        require_count("kv_heads", kv_heads, least=1)
        require_count("query_heads", query_heads, least=kv_heads)
        require_count("max_requests", max_requests)
        require_count("drafts", drafts)
        self._target = target
        self._diffkv = k_size != v_size
        group = query_heads // kv_heads
        self._block_tokens = max(16, power_of_two_above(group)) // group

        threshold = _MOST_SPLIT_PROGRAMS // kv_heads
        # A captured graph must split for every batch that it replays, or for none.
        self._threshold = min(capture_sizes, key=lambda n: abs(n - threshold), default=threshold)
        width = min(_MOST_SPLIT_QUERY, 1 + drafts * (2 if parallel_drafting else 1))
        requests = min(self._threshold, max_requests)

        self._most_for_many = underfilled = most_requests_with_64_segments(target, kv_heads)
        if underfilled:
            rows = max(min(underfilled, requests) * width, ceil_div(requests * width, _FOLD))
            self.scratch = Scratch.allocate(allocator, rows, query_heads, _MANY_SEGMENTS, v_size)
            self._few = self.scratch.folded(_FOLD)
        else:
            rows = requests * width
            self.scratch = Scratch.allocate(allocator, rows, query_heads, _FEW_SEGMENTS, v_size)
            self._few = self.scratch

    @property
    def nbytes(self) -> int:
        return self.scratch.output.nbytes + 2 * self.scratch.maximum.nbytes

    def scratch_for(self, requests: int, tokens: int) -> Scratch:
        many = requests <= self._most_for_many and tokens <= self.scratch.rows
        return self.scratch if many else self._few

    def plan(self, requests: int, tokens: int, max_query_len: int, *, windowed: bool) -> Plan:
        """Reads no device memory, so one plan serves every replay of a captured step."""
        scratch = self.scratch_for(requests, tokens)
        if self._diffkv:
            blocks, longest = requests, 1 if windowed else _MOST_SPLIT_DIFFKV_QUERY
        else:
            blocks = requests * ceil_div(max_query_len, self._block_tokens)
            longest = _MOST_SPLIT_QUERY
        split = blocks <= self._threshold and max_query_len <= longest and tokens <= scratch.rows
        return Plan(self._target, scratch if split else None)
