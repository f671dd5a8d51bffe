"""The inputs of matmul cases. docs/matmul.md says what each pattern shows."""

import torch

from reference import quantized
from reference.formats import FORMATS as FLOATS
from reference.matmul import GROUP
from suite.matmul.matrices import Rows, distinct_rows, scale_grid, shuffled

_LATTICE_TERMS = 2**13  # nonzero products of 1 or 2 in a sum, which so stays within 14 bits
_BALLAST = 2.0**7  # in each operand, beside elements of 1 / 4


class Side:
    """Draws one operand. Its elements and its scales are near 1 until `rows` shifts them."""

    def __init__(self, case, format, depth, draws, fnuz):
        self._case, self._format, self._draws = case, format, draws
        self._element = format and quantized.element_of(format, fnuz)
        self.shape = distinct_rows(depth), depth

    def _choice(self, options, *shape):
        picks = self._draws.bytes(0, len(options), *shape).int().flatten()
        return torch.as_tensor(options, dtype=torch.float64).index_select(0, picks).view(shape)

    def signs(self):
        return self._choice([1, -1], *self.shape)

    def small_integers(self):
        """A 16-bit operand has no scales, and needs more bits for its sums to be rounded."""
        return self._choice([1, -1, 2, -2] if self._format else range(-15, 16, 2), *self.shape)

    def noise(self):
        normal = self._draws.normal(*self.shape)
        if not self._format:
            return normal
        return quantized.nearest(normal * quantized.largest(self._element) / 3, self._element)

    def any_codes(self):
        """Every finite code is equally likely."""
        if not self._format:
            return self.noise() * self._choice(range(-6, 3), *self.shape).exp2()
        codes = FLOATS[self._element].values()
        return self._choice(codes[codes.isfinite()], *self.shape)

    def one_in_a_row(self):
        """They spread over all of K, and the first two lie at its ends."""
        rows, depth = self.shape
        place = (shuffled(self._draws, rows, rows) + self._draws.uniform(0, 1, rows)) * depth / rows
        place[:2] = torch.tensor([depth - 1, 0])
        hot = self.any_codes()[:, :1]
        return (
            torch.zeros(self.shape)
            .double()
            .scatter_(1, place.long()[:, None], hot.where(hot != 0, 1))
        )

    def rows(self, elements, shifts, *, fills_range=False, has_even_blocks=False):
        """`shifts` has an exponent for each 32 columns. Only MX formats can follow each one."""
        format, (count, depth) = self._format, self.shape
        if not format:
            by_row = self._choice(range(-3, 1), count, 1)
            numbers = elements * (by_row + shifts.repeat_interleave(32)[:depth]).exp2()
            return Rows(None, numbers.to(getattr(torch, self._case.dtype)))
        grid = scale_grid(format, count, depth)
        exponents = self._choice(range(-3, 1), grid[0], 1)
        exponents = exponents + self._choice([0] if has_even_blocks else range(3), *grid)
        exponents -= fills_range * (2 if self._element == "e2m1" else 8)
        fractions = self._draws.uniform(0.5, 1, *grid) if self._case.any_scales else 1
        whole = None
        if format.startswith("mx"):
            scales = (exponents + shifts).exp2()
        elif format == "nvfp4":
            scales, whole = self._two_levels(exponents.exp2() * fractions, shifts[0], fills_range)
        else:
            scales = (exponents + shifts[0]).exp2() * fractions
        scales = quantized.stored_scales(scales, format)
        if self._case.wide and grid[0] == count:  # quantisers may give empty blocks a scale of 0
            is_empty = quantized.block_maxima(elements, format) == 0
            scales.view(torch.uint8).view(*grid, -1)[is_empty] = 0
        return Rows(format, quantized.stored(elements, self._element), scales, whole)

    def _two_levels(self, scales, shift, fills_range):
        lift = self._choice(range(1, 7), 1)[0]
        if self._case.wide and fills_range:  # every e4m3 scale, from 0 and the subnormal ones on
            scales, lift = self._choice(FLOATS["e4m3fn"].values()[:0x7F], *scales.shape) / 2**10, 10
        whole = (shift - lift).exp2()
        if self._case.any_scales:
            whole = whole * self._draws.uniform(0.5, 1, 1)[0]
        return quantized.nearest(scales * 2**lift, "e4m3fn"), whole.float()


def _shifts(case, depth, draws):
    """Exponents that the weights gain and the activations lose."""
    count, a_format = -(-depth // 32), case.activations
    if not case.wide:
        return torch.zeros(count, dtype=torch.float64)
    is_free = case.weights.startswith("mx") or case.weights == "16-bit"
    reach = 6 if case.dtype == "float16" and not a_format else 96 if is_free else 24
    if is_free:
        return draws.uniform(-reach, reach, count).round()
    # No model's weights are huge, so only quantised activations become tiny.
    shift = -reach if case.pattern == "one-hot" else reach if a_format else 4
    return torch.full((count,), shift, dtype=torch.float64)


def _ballast(a, w, is_fp4):
    """The first group adds one huge product, and the last takes it away. Between, all are small."""
    left, right = a.signs().abs() / 4, w.small_integers().abs().clamp(max=2) / 4
    if is_fp4:
        return left * 4, right * 4
    last = (a.shape[1] - 1) // GROUP * GROUP
    for side, sign in (left, 1), (right, -1):
        side[:, :GROUP] = side[:, last:] = 0
        side[:, 0], side[:, last] = _BALLAST, sign * _BALLAST
    return left, right


def draw_operands(case, depth, draws, fnuz):
    """The distinct rows of a and of w."""
    a, w = (Side(case, format, depth, draws, fnuz) for format in case.formats)
    options = {"fills_range": True}
    if case.pattern == "lattice":
        kept = draws.uniform(0, depth, *a.shape) < _LATTICE_TERMS if depth > _LATTICE_TERMS else 1
        elements, options = (a.signs() * kept, w.small_integers()), {}
    elif case.pattern == "ballast":
        elements, options = _ballast(a, w, "fp4" in case.weights), {"has_even_blocks": True}
    elif case.pattern == "one-hot":
        elements = a.one_in_a_row(), w.any_codes()
    elif case.pattern == "one-hot-weights":
        elements = a.any_codes(), w.one_in_a_row()
    else:
        elements = [x.abs() if case.pattern == "positive" else x for x in (a.noise(), w.noise())]
    shifts = _shifts(case, depth, draws)
    return a.rows(elements[0], -shifts, **options), w.rows(elements[1], shifts, **options)
