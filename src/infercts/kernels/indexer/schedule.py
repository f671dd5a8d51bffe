"""Shares a launch's keys evenly among its programs. No schedule changes any result."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from infercts.kernels.arguments import ceil_div
from infercts.kernels.indexer.chunks import Piece
from infercts.protocol import Planning

KEYS = 64  # in one tile of the logits kernel
TASK_WORDS = 5  # first row, rows, request, first key, end of the keys
# What a compute unit holds at once, by the columns of a program's products. With fp8 it
# holds one more, since nothing is unpacked.
_PROGRAMS_PER_UNIT = {16: 6, 32: 6, 64: 4, 128: 3}
_SLICES_OF_A_FULL_GRID = 4
_LEAST_SLICE_TILES = 2


def count_slots(most_units: int, columns: int, width: int, planning: Planning, fp8: bool) -> int:
    """The programs of a launch. It depends on shapes alone, so a graph can keep it."""
    if planning.splits is not None:
        return most_units * planning.splits
    resident = planning.target.compute_units * (_PROGRAMS_PER_UNIT[columns] + fp8)
    wanted = max(resident, most_units * _SLICES_OF_A_FULL_GRID)
    return min(wanted, most_units * max(1, ceil_div(width, KEYS * _LEAST_SLICE_TILES)))


def build_schedule(
    pieces: Sequence[Piece], ends: NDArray[np.int64], unit_rows: int, slots: int
) -> NDArray[np.int32]:
    """Tasks [slots, TASK_WORDS], with rows counted from that of `ends[0]`. Spare ones are 0.

    A unit is up to `unit_rows` rows of one request, which share their key tiles.
    """
    tasks = np.zeros((slots, TASK_WORDS), np.int32)
    if not pieces:
        return tasks
    offset = pieces[0].rows.start
    units = np.array(
        [
            (first - offset, min(unit_rows, piece.rows.stop - first), piece.request)
            for piece in pieces
            for first in piece.rows[::unit_rows]
        ]
    )
    reach = np.maximum.reduceat(ends[: pieces[-1].rows.stop - offset], units[:, 0])
    units, reach = units[reach > 0], reach[reach > 0]
    tiles = -(-reach // KEYS)
    # Rounding up costs each unit less than one slot, so keep one each aside.
    spare = slots - len(units)
    slices = -(-tiles * spare // max(tiles.sum(), 1)) if spare else np.ones_like(tiles)
    slices = np.minimum(slices, tiles)
    unit = np.repeat(np.arange(len(units)), slices)
    index = np.arange(len(unit)) - (np.cumsum(slices) - slices)[unit]
    first, last = (tiles[unit] * at // slices[unit] * KEYS for at in (index, index + 1))
    tasks[: len(unit)] = np.column_stack([units[unit], first, np.minimum(last, reach[unit])])
    return tasks
