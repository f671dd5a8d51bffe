"""Dense matrices on which every legal kernel gives nearly the same small integers.

Columns come in pairs whose products cancel, but only if both are summed under the right scales.
The few columns without a partner decide the result. x and h are powers of two, which no quantiser
changes.
"""

import torch

from infercts import Experts, Glu
from reference.experts import WeightedSums
from suite.moe.matrices import integer_matrices

_MOST_SELECTORS, _LONE_UNITS = 24, 8
_SCALING_NOISE = 1 / 16  # of a step, for the fp32 roundings of scales that are no powers of two


class _Pairs:
    """Splits the columns of one matrix into lone ones and pairs, and gives each a size of 1 or 2.

    A column's activations are larger by its size, and its weights smaller. So a quantiser's scale
    differs from block to block.
    """

    def __init__(self, draws, columns, lone, climbing):
        order = draws.permutation(columns)
        lone += (columns - lone) % 2
        self.lone, paired = order[:lone], order[lone:]
        if climbing:  # the sum rises through the first half, and falls through the second
            paired = paired.sort().values
        self.pairs, self._draws, self._climbing = len(paired) // 2, draws, climbing
        # Each column's place in [first members, second members, lone columns].
        self._places = torch.cat([paired, self.lone]).argsort()
        column = torch.arange(columns)
        is_mixed = draws.bytes(0, 2, columns // 16 + 1)[column // 16] * (column // 128 % 3 != 0)
        self.sizes = (1 + is_mixed).to(torch.int8)

    def signs(self, draws, *shape):
        if self._climbing:
            return torch.ones(*shape, self.pairs, dtype=torch.int8)
        return draws.bytes(0, 2, *shape, self.pairs).view(torch.int8).mul_(2).sub_(1)

    def joined(self, first, second, lone):
        return torch.cat([first, second, lone], -1).index_select(-1, self._places)

    def weights(self, lone):
        """[..., columns], given those of the lone columns."""
        first = self.signs(self._draws, *lone.shape[:-1])
        weights = self.joined(first, -first, lone).mul_(4 // self.sizes)
        return weights.index_copy_(-1, self.lone, lone)


def _integers(draws, low, high, *shape):
    """From `low` to `high`, both included."""
    return draws.bytes(0, high - low + 1, *shape).view(torch.int8) + low


class Lattice:
    def __init__(self, case, draws, fp8):
        experts, hidden, width, gate = case.live_experts, case.hidden, case.width, case.flat_gate
        self._case, climbing = case, case.pattern == "climbing"
        self._selectors = count = min(hidden // 4, _MOST_SELECTORS)
        self._columns = _Pairs(draws, hidden, 2 * count, climbing)
        units = _Pairs(draws, width, min(width, _LONE_UNITS) // 2 * 2, climbing)

        # What each selector makes of each hidden unit: h is `gate` times this.
        paired = units.signs(draws, experts, count)
        lone = 2 * _integers(draws, 0, 1, experts, count, len(units.lone)) - 1
        levels = _integers(draws, 1, 2, experts, count, 1)
        self._h = (units.joined(paired, paired, lone) * units.sizes * levels).mT
        biases = [_integers(draws, -1, 1, experts, n) * case.bias for n in (2 * width, hidden)]
        # A selector is two columns, whose weights add up. A gate's unit is half of `gate`.
        sums = torch.cat([torch.full_like(self._h, 2), self._h - int(case.glu[1])], 1)
        sums -= biases[0][..., None]
        spare = sums[..., : len(self._columns.lone) - 2 * count].sign()
        gate_up = self._columns.weights(torch.cat([sums // 2, sums - sums // 2, spare], 2))
        self._down = _integers(draws, -2, 2, experts, hidden, len(units.lone))
        self._h, self._down_bias = self._h[:, units.lone], biases[1]

        dtype = getattr(torch, case.dtype)
        of_rows = torch.tensor([gate / 2, 1.0]).repeat_interleave(width)
        of_down = torch.full((hidden,), 1 / gate)
        static = {"nvfp4": (2**-3 / 6, gate / 24), "fp8-tensor": (2**-4, gate / 8)}.get(case.format)
        self.layer = Experts(
            gate_up=integer_matrices(draws, case, fp8, gate_up, of_rows),
            down=integer_matrices(draws, case, fp8, units.weights(self._down), of_down),
            gate_up_bias=(biases[0] * of_rows).to(dtype) if case.bias else None,
            down_bias=biases[1].to(dtype) if case.bias else None,
            glu=Glu(*case.glu),
            input_scales=static and torch.tensor(static),
        )

    def tokens(self, draws):
        """x, and routing weights that are powers of two, since a kernel may apply them to h."""
        case, columns = self._case, self._columns
        self._selected = draws.permutation(case.tokens + self._selectors)[: case.tokens]
        self._selected %= self._selectors
        lone = torch.zeros(case.tokens, len(columns.lone), dtype=torch.int8)
        lone.scatter_(1, self._selected[:, None] + torch.tensor([0, self._selectors]), 1)
        paired = columns.signs(draws, case.tokens) * _integers(draws, 1, 2, case.tokens, 1)
        x = (
            columns.joined(paired, paired, lone)
            .mul_(columns.sizes)
            .index_copy_(1, columns.lone, lone)
        )
        weights = torch.exp2(-draws.bytes(0, 4, case.tokens, case.chosen).float())
        return x.to(getattr(torch, case.dtype)), weights

    def answer(self, among_live, weights, how):
        """The exact output and its bound, from the lone columns alone."""
        case = self._case
        sigmoid = torch.tensor(case.glu[0] * case.flat_gate, dtype=torch.float64).sigmoid()
        sums = WeightedSums((case.tokens, case.hidden), how)
        for expert in among_live[among_live >= 0].unique().tolist():
            rows, choice = (among_live == expert).nonzero().T
            steps = (self._down[expert].double() @ self._h[expert].double()).T
            y = sigmoid * steps + self._down_bias[expert]
            # Roundings change all of h by one factor, since its elements differ by powers of two.
            error = (1 - sigmoid) * steps.abs() + 4 * how.rounding(steps.abs()) + _SCALING_NOISE
            error += how.rounding(y.abs() + error)
            selected = self._selected[rows]
            sums.add(rows, weights[rows, choice].double(), y[selected], error[selected])
        return sums.total, sums.bound(case.chosen)
