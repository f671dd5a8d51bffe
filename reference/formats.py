"""Small floating-point formats from their definitions, with no conversion by torch or a GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    fraction_bits: int
    bias: int
    finite_codes: int  # of one sign; the next is infinity if there is one, and the rest NaN
    has_infinity: bool = False
    has_negative_zero: bool = True  # if not, that code is NaN

    @property
    def sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    def _ladder(self) -> Tensor:
        """The finite magnitudes, and one more, as if the exponent went on."""
        code = torch.arange(self.finite_codes + 1)
        exponent, fraction = code >> self.fraction_bits, code % 2**self.fraction_bits
        significand = fraction.double() / 2**self.fraction_bits + (exponent > 0)
        return (exponent.clamp(min=1) - self.bias).double().exp2().mul(significand)

    def values(self) -> Tensor:
        """Of every code, in float64."""
        magnitudes = torch.full((self.sign_bit,), torch.nan, dtype=torch.float64)
        magnitudes[: self.finite_codes] = self._ladder()[:-1]
        if self.has_infinity:
            magnitudes[self.finite_codes] = torch.inf
        values = torch.cat([magnitudes, -magnitudes])
        if not self.has_negative_zero:
            values[self.sign_bit] = torch.nan
        return values

    def midpoints(self) -> Tensor:
        ladder = self._ladder()
        return (ladder[:-1] + ladder[1:]) / 2

    def nearest(self, x: Tensor) -> Tensor:
        """Ties go to the even code. What rounds beyond the largest value gives an infinity."""
        below, above = (torch.bucketize(x.abs(), self.midpoints(), right=r) for r in (False, True))
        code = torch.where(below % 2 == 0, below, above)
        rounded = self._ladder()[code].masked_fill(code == self.finite_codes, torch.inf).copysign(x)
        return (rounded if self.has_negative_zero else rounded + 0).where(~x.isnan(), x)


FORMATS = {
    "bf16": Format(8, 7, 127, 0x7F80, has_infinity=True),
    "fp16": Format(5, 10, 15, 0x7C00, has_infinity=True),
    "e4m3fn": Format(4, 3, 7, 0x7F),
    "e4m3fnuz": Format(4, 3, 8, 0x80, has_negative_zero=False),
    "e2m1": Format(2, 1, 1, 8),
}
