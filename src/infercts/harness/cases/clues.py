"""What a failure shows of its cause: its symptom, and where a tensor is wrong."""

import re

import torch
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
    counts = torch.stack(
        [
            torch.stack([cell.count_nonzero() / cell.numel() for cell in _cells(band)])
            for band in grid.tensor_split(min(len(grid), _MOST_ROWS))
        ]
    )
    return WrongMap(
        name=name,
        shape=list(wrong.shape),
        wrong_rows=int(grid.any(1).sum()),
        wrong_columns=int(grid.any(0).sum()),
        cells=" ".join("".join(".+#"[(x > 0) + (x == 1)] for x in row) for row in counts.tolist()),
    )


def _cells(band: Tensor) -> tuple[Tensor, ...]:
    return band.tensor_split(min(band.shape[1], _MOST_COLUMNS), 1)
