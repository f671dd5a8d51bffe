"""How many of a row's best logits top-k and top-p may keep."""

import torch
from torch import Tensor

from reference.rounding import FP32_STEP


def kept_counts(ordered: Tensor, k: Tensor | None, p: Tensor | None) -> tuple[Tensor, Tensor]:
    """The fewest and the most, for each row of logits that are sorted from the best down."""
    fewest = most = ordered.isfinite().sum(1)
    if k is not None:
        with_ties = (ordered >= ordered.gather(1, k.long()[:, None] - 1)).sum(1)
        fewest, most = fewest.minimum(k), most.minimum(with_ties)
    if p is None:
        return fewest, most
    return _nucleus(ordered, fewest, p, -1), _nucleus(ordered, most, p, 1)


def _nucleus(ordered: Tensor, count: Tensor, p: Tensor, direction: int) -> Tensor:
    """Among the first `count`, with every fp32 rounding against it or for it."""
    gap = ordered[:, : int(count.max())].double() - ordered[:, :1]
    is_candidate = torch.arange(gap.shape[1]) < count[:, None]
    mass = gap.masked_fill(~is_candidate, -torch.inf).softmax(1)
    # An addition errs by no more than ε, and by no more than its smaller term.
    of_sums = mass.clamp(max=FP32_STEP).sum(1) * (1 + 2 * FP32_STEP * count)
    of_exps = FP32_STEP * (8 - 2 * (mass * gap).nan_to_num().sum(1))
    goal = p + direction * 2 * (of_sums + of_exps)
    return ((mass.cumsum(1) - mass < goal[:, None]) & is_candidate).sum(1).clamp(min=1)
