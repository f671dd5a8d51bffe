"""What a failure shows of its cause: its symptom, and where a tensor is wrong."""

import re

from torch import Tensor

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.diagnosis import describe_error
from infercts.results.causes import without_numbers
from infercts.results.records import Clues, WrongMap

_MOST_ROWS, _MOST_COLUMNS = 16, 48


def clues_of(problem: Exception, size: int) -> Clues:
    if not isinstance(problem, Mismatch):
        first, *rest = describe_error(problem).splitlines()
        place = f", at {rest[-1].strip()}" if rest else ""
        return Clues(symptom=without_numbers(first) + place, size=size)
    if compared := problem.compared:
        name = re.sub(r" \d+$", "", compared.name)  # a layer's number
        wrong = _map(compared.name, compared.wrong)
        return Clues(symptom=f"wrong values in {name}", size=size, map=wrong)
    # Up to where it says which element, and what that holds.
    return Clues(symptom=without_numbers(re.split(r"\. |\n", str(problem))[0]), size=size)


def _map(name: str, wrong: Tensor) -> WrongMap:
    grid = wrong.cpu().reshape(len(wrong) if wrong.dim() > 1 else 1, -1)
    bands = [_split(band, _MOST_COLUMNS, 1) for band in _split(grid, _MOST_ROWS, 0)]
    marks = [[".+#"[bool(cell.any()) + bool(cell.all())] for cell in band] for band in bands]
    return WrongMap(
        name=name,
        shape=list(wrong.shape),
        wrong_rows=int(grid.any(1).sum()),
        wrong_columns=int(grid.any(0).sum()),
        cells=" ".join(map("".join, marks)),
    )


def _split(grid: Tensor, most: int, dim: int) -> tuple[Tensor, ...]:
    """The larger parts are spread evenly, so that the map is true to scale."""
    size, count = grid.shape[dim], min(grid.shape[dim], most)
    return grid.tensor_split([size * part // count for part in range(1, count)], dim)
