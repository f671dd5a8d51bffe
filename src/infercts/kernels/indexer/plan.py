"""Plans an indexer step: its launches, their schedules, and the memory that they use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, power_of_two_above, require, require_count
from infercts.kernels.indexer import chunks
from infercts.kernels.indexer.chunks import Piece
from infercts.kernels.indexer.schedule import TASK_WORDS, build_schedule, count_slots
from infercts.kernels.indexer.topk import most_list_words
from infercts.kernels.indexer.workspace import Shape, Workspace
from infercts.protocol import IndexerBatch, Planning, Selection
from infercts.targets import Target

_LEAST_HEADS, _UNIT_HEADS = 16, 128  # columns of one program's products
# Gathering pays once the context is so many times the pool's entries.
_DECODE_GATHER, _PREFILL_GATHER = 3, 1.5


def wide_heads(heads: int) -> int:
    return max(_LEAST_HEADS, power_of_two_above(heads))


@dataclass(frozen=True)
class _Cut:
    """A launch, before it has memory."""

    pieces: Sequence[Piece]
    rows: range  # in a decode step, the padding too
    width: int  # of its logits
    most_units: int
    unit_rows: int = 1
    gathers: bool = False


@dataclass(frozen=True)
class GatherLists:
    requests: Tensor  # [rows]
    starts: Tensor  # [rows, P], each candidate block's first entry
    slots: Tensor  # [rows, P], and where that lies, so that any layer's cache can be read
    columns: Tensor  # [rows], of the compact logits


@dataclass(frozen=True)
class Launch:
    rows: slice
    width: int
    unit_rows: int
    schedule: Tensor
    lists: GatherLists | None  # None unless it gathers


@dataclass
class Plan:
    target: Target
    shape: tuple[int, int]  # rows and heads
    pool: tuple[int, int] | None  # blocks, and entries in each
    whole: list[Launch]  # score every visible entry
    consuming: list[Launch]  # score candidates, by mask or by gather
    padding: slice  # rows that no launch covers
    scores: Workspace
    lists_built: bool = field(default=False, init=False)

    def scratch(self, launch: Launch) -> list[Tensor]:
        rows = launch.rows.stop - launch.rows.start
        return self.scores.views(*_score_shapes(rows, launch.width, self.pool, bool(launch.lists)))


def _score_shapes(
    rows: int, width: int, pool: tuple[int, int] | None, gathers: bool
) -> list[Shape]:
    """Logits; beside whole ones, a score or a mark for each candidate block; top-k's lists."""
    blocks = ceil_div(width, pool[1]) if pool and not gathers else 0
    return [(rows, width), (rows, blocks), (most_list_words(rows, width),)]


class IndexerPlanner:
    """Owns the memory of the steps that it plans. A plan lasts until the next one is made.

    A decode step's launches and addresses follow from its shapes and upper bounds alone, so a
    captured graph serves any later step of the same shape.
    """

    def __init__(
        self, planning: Planning, heads: int, selection: Selection | None, fp8: bool = False
    ) -> None:
        for name in "splits", "logits_budget", "gather_rows":
            if (count := getattr(planning, name)) is not None:
                require_count(name, count, least=1)
        self._planning, self._heads, self._selects = planning, heads, selection is not None
        self._pool, self._fp8 = None, fp8
        if selection and selection.candidates is not None:
            self._pool = selection.candidates.shape[1], selection.block
        self._budget = planning.logits_budget or chunks.LOGITS_BUDGET
        self._most_unit_rows = max(1, _UNIT_HEADS // wide_heads(heads))
        self._scores = Workspace(planning.workspace, torch.float32)  # of one launch at a time
        self._kept = Workspace(planning.workspace, torch.int32)  # schedules and gather lists

    @property
    def nbytes(self) -> int:
        return self._scores.nbytes + self._kept.nbytes

    def reserve(self, *, max_tokens: int, max_requests: int, drafts: int, max_entries: int) -> None:
        """Room for any decode step within these limits."""
        rows = min(max_tokens, max_requests * (1 + drafts))
        cut = _Cut([], range(rows), max_entries, rows)
        self._reserve([cut, self._gathering(cut)] if self._pool else [cut])

    def lock(self) -> None:
        self._scores.lock()
        self._kept.lock()

    def plan(self, batch: IndexerBatch) -> Plan:
        """This reads the batch's lengths, and so waits for the device."""
        starts, ends = batch.query_start_loc.tolist(), batch.ends.cpu().numpy().astype(np.int64)
        width = batch.max_seq_len // batch.ratio
        _check_contents(starts, ends, width, batch.max_query_len)
        requests = [
            Piece(request, range(first, last), int(ends[first:last].max()))
            for request, (first, last) in enumerate(pairwise(starts))
            if last > first
        ]
        decodes = [piece for piece in requests if piece.request < batch.num_decodes]
        only_decodes = batch.num_decodes == len(starts) - 1
        covered = len(ends) if only_decodes else starts[-1]
        decode_rows = covered if only_decodes else starts[batch.num_decodes]
        longest = batch.max_query_len if only_decodes else max([0, *(len(p.rows) for p in decodes)])
        decode = self._decode(decodes, decode_rows, batch.num_decodes, longest, width)
        prefill = self._prefill(requests[len(decodes) :])

        masked, gathering = self._consumers(decode, prefill)
        whole = decode + prefill
        launches = self._realise(whole + gathering, ends)
        consuming = [launches[n] for n, cut in enumerate(whole) if any(cut is m for m in masked)]
        return Plan(
            target=self._planning.target,
            shape=(len(ends), self._heads),
            pool=self._pool,
            whole=launches[: len(whole)],
            consuming=consuming + launches[len(whole) :],
            padding=slice(covered, len(ends)),
            scores=self._scores,
        )

    def _decode(
        self, pieces: list[Piece], rows: int, requests: int, longest: int, width: int
    ) -> list[_Cut]:
        """Native steps, padded or not, have `longest` rows a request, which share key tiles."""
        native = longest > 1 and rows == requests * longest
        unit_rows = min(power_of_two_above(longest), self._most_unit_rows) if native else 1
        units = requests * ceil_div(longest, unit_rows) if native else rows
        return [_Cut(pieces, range(rows), width, units, unit_rows)] if rows else []

    def _prefill(self, requests: list[Piece]) -> list[_Cut]:
        if (starts := self._planning.chunk_starts) is not None:
            parts = chunks.chunks_from(requests, starts)
        else:
            parts = chunks.chunks_within(requests, self._budget)
        rows = self._most_unit_rows
        return [
            _Cut(
                part,
                chunks.rows_of(part),
                chunks.width_of(part),
                sum(ceil_div(len(piece.rows), rows) for piece in part),
                rows,
            )
            for part in parts
        ]

    def _consumers(self, decode: list[_Cut], prefill: list[_Cut]) -> tuple[list[_Cut], list[_Cut]]:
        """The whole launches that consumers mask, and the launches that they gather in."""
        if self._pool is None:
            return [], []
        columns, wish = self._pool[0] * self._pool[1], self._planning.gather

        def gathers(cut: _Cut, factor: float) -> bool:
            return cut.width >= factor * columns if wish is None else wish

        masked = [cut for cut in decode if not gathers(cut, _DECODE_GATHER)]
        masked += [cut for cut in prefill if not gathers(cut, _PREFILL_GATHER)]
        most_rows = self._planning.gather_rows or chunks.rows_within(self._budget, columns)
        parts = [cut.pieces for cut in prefill if gathers(cut, _PREFILL_GATHER)]
        gathering = [cut for cut in decode if gathers(cut, _DECODE_GATHER)]
        gathering += [
            _Cut([piece], piece.rows, piece.context, len(piece.rows))
            for piece in chunks.gather_launches(parts, most_rows)
        ]
        return masked, [self._gathering(cut) for cut in gathering]

    def _gathering(self, cut: _Cut) -> _Cut:
        """Each row has candidates of its own, so no two share a tile."""
        assert self._pool
        width = self._pool[0] * self._pool[1]
        return replace(cut, width=width, unit_rows=1, most_units=len(cut.rows), gathers=True)

    def _kept_shapes(self, cut: _Cut) -> list[Shape]:
        columns = cut.unit_rows * wide_heads(self._heads)
        slots = count_slots(cut.most_units, columns, cut.width, self._planning, self._fp8)
        shapes: list[Shape] = [(slots, TASK_WORDS)]
        if cut.gathers and self._pool:
            rows, pool = len(cut.rows), self._pool[0]
            shapes += [(rows,), (rows, pool), (rows, pool), (rows,)]
        return shapes

    def _reserve(self, cuts: list[_Cut]) -> list[Shape]:
        for cut in cuts if self._selects else []:
            self._scores.reserve(*_score_shapes(len(cut.rows), cut.width, self._pool, cut.gathers))
        shapes = [shape for cut in cuts for shape in self._kept_shapes(cut)]
        self._kept.reserve(*shapes)
        return shapes

    def _realise(self, cuts: list[_Cut], ends: np.ndarray) -> list[Launch]:
        kept = iter(self._kept.views(*self._reserve(cuts)))
        self._scores.views()  # allocated now, and not while a graph is captured
        launches = []
        for cut in cuts:
            rows = slice(cut.rows.start, cut.rows.stop)
            schedule, *lists = (next(kept) for _ in self._kept_shapes(cut))
            reach = np.minimum(ends[rows], cut.width)
            tasks = build_schedule(cut.pieces, reach, cut.unit_rows, len(schedule))
            schedule.copy_(torch.from_numpy(tasks))
            if lists:
                owners = [piece.request for piece in cut.pieces for _ in piece.rows]
                lists[0][: len(owners)].copy_(torch.tensor(owners))  # padding rows read no page
            gather_lists = GatherLists(*lists) if lists else None
            launches.append(Launch(rows, cut.width, cut.unit_rows, schedule, gather_lists))
        return launches


def _check_contents(starts: list[int], ends: np.ndarray, width: int, most_rows: int) -> None:
    require(
        starts[0] == 0 and starts == sorted(starts) and starts[-1] <= len(ends),
        f"query_start_loc must rise from 0 to at most the {len(ends)} rows",
    )
    rows = max([0, *(last - first for first, last in pairwise(starts))])
    require(rows <= most_rows, f"a request has {rows} rows, but max_query_len is {most_rows}")
    require(not ends[starts[-1] :].any(), "ends must be 0 in padding rows")
    longest = int(ends.max(initial=0))
    require(longest <= width, f"a row sees {longest} entries, but max_seq_len allows {width}")
