"""Judges a top-k by the scores that it selected, so that any order and any tie-break pass."""

import torch
from torch import Tensor

LAYER_TOLERANCE = 1e-4  # of a row's largest finite magnitude


def misselection(
    scores: Tensor, eligible: Tensor, picked: Tensor, tolerance: float = 0.0
) -> tuple[int, str] | None:
    """The first wrong row of picked [rows, k], and what is wrong with it.

    A row holds min(k, eligible) distinct eligible columns and then -1. Its i-th best score is the
    row's i-th best, less the tolerance at most. A row with a NaN may have any scores, and more -1.
    """
    k, width = picked.shape[1], scores.shape[1]
    picked, place = picked.long(), torch.arange(k)
    # One column more, which is never eligible, takes every index that is out of range.
    eligible = torch.nn.functional.pad(eligible, (0, 1))
    scores = torch.nn.functional.pad(scores, (0, 1)).masked_fill(~eligible, -torch.inf)
    column = picked.where((picked >= 0) & (picked < width), width)
    count, has_nan = eligible.sum(1, keepdim=True).clamp(max=k), scores.isnan().any(1, keepdim=True)

    def first(wrong: Tensor) -> list[int] | None:
        return wrong.nonzero()[0].tolist() if wrong.any() else None

    if at := first((picked != -1) & ~eligible.gather(1, column)):
        return at[0], f"place {at[1]} holds {int(picked[at[0], at[1]])}, which it cannot select"
    rising = picked.sort(1).values
    if at := first((rising[:, 1:] == rising[:, :-1]) & (rising[:, 1:] >= 0)):
        return at[0], f"{int(rising[at[0], at[1]])} is selected twice"
    if at := first(((picked == -1) != (place >= count)) & ~has_nan):
        row, held = at[0], int(picked[at[0], at[1]])
        return row, f"place {at[1]} holds {held}, but {int(count[row])} indices must come, then -1"

    best = scores.topk(min(k, width), 1)
    got = scores.gather(1, column).sort(1, descending=True).values[:, :width]
    largest = scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    if at := first((got < best.values - tolerance * largest) & ~has_nan):
        row = at[0]
        missed = best.indices[row][~torch.isin(best.indices[row], picked[row])][0]
        worst = got[row, int(count[row]) - 1]
        return row, (
            f"{int(missed)} is left out, with a score of {float(scores[row, missed]):.9g}, "
            f"while one of {float(worst):.9g} is selected (allowed: "
            f"{float(tolerance * largest[row]):.3g})"
        )
    return None
