"""Cuts a step's prefill rows into launches whose logits fit a budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

LOGITS_BUDGET = 512 * 2**20


@dataclass(frozen=True)
class Piece:
    """Some consecutive rows of one request."""

    request: int
    rows: range
    context: int  # the request's entries


def rows_within(budget: int, width: int) -> int:
    return max(1, budget // (4 * max(width, 1)))


def width_of(chunk: Sequence[Piece]) -> int:
    return max(piece.context for piece in chunk)


def rows_of(chunk: Sequence[Piece]) -> range:
    return range(chunk[0].rows.start, chunk[-1].rows.stop)


def _cut(piece: Piece, most_rows: int) -> list[Piece]:
    firsts = range(0, len(piece.rows), most_rows)
    return [Piece(piece.request, piece.rows[n : n + most_rows], piece.context) for n in firsts]


def chunks_within(requests: Sequence[Piece], budget: int) -> list[list[Piece]]:
    """Requests join a chunk while its rows fit. One that does not fit alone is cut by rows."""
    chunks: list[list[Piece]] = []
    is_open = False
    for request in requests:
        joined = [*chunks[-1], request] if is_open else None
        if joined and len(rows_of(joined)) <= rows_within(budget, width_of(joined)):
            chunks[-1] = joined
            continue
        pieces = _cut(request, rows_within(budget, request.context))
        chunks += [[piece] for piece in pieces]
        is_open = len(pieces) == 1
    return chunks


def chunks_from(requests: Sequence[Piece], starts: Sequence[int]) -> list[list[Piece]]:
    """Chunks that begin at the given rows."""
    if not requests:
        return []
    rows = rows_of(requests)
    edges = sorted({rows.start, *(start for start in starts if start in rows), rows.stop})
    return [
        [
            Piece(piece.request, shared, piece.context)
            for piece in requests
            if (shared := range(max(first, piece.rows.start), min(last, piece.rows.stop)))
        ]
        for first, last in pairwise(edges)
    ]


def gather_launches(chunks: Sequence[Sequence[Piece]], most_rows: int) -> list[Piece]:
    """Rejoins each request's consecutive rows in the chunks that gather, and cuts them anew."""
    runs: list[Piece] = []
    for piece in (piece for chunk in chunks for piece in chunk):
        if runs and runs[-1].request == piece.request and runs[-1].rows.stop == piece.rows.start:
            runs[-1] = Piece(piece.request, rows_of([runs[-1], piece]), piece.context)
        else:
            runs.append(piece)
    return [launch for run in runs for launch in _cut(run, most_rows)]
