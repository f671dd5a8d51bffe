"""fp8 vectors whose dot products are exact, even in Hopper's short accumulator."""

from functools import cache

import torch

from reference import indexer_fp8

# Whole numbers up to 15 use every bit of e4m3's significand. Times these powers of two, they
# reach from its subnormals to 240. The products of one sign sum to about 4,000 of 8,192 units.
_LARGEST, _EXPONENTS = 15, range(-9, 5)


@cache
def _codes(fp8):
    whole = torch.arange(-_LARGEST, _LARGEST + 1, dtype=torch.float64)
    return indexer_fp8.encode(torch.tensor(_EXPONENTS).exp2()[:, None] * whole, fp8)


def lattice(draws, fp8, *shape):
    """Codes, and the power of two [..., 1] that each vector's whole numbers are multiplied by."""
    exponent = draws.bytes(0, len(_EXPONENTS), *shape[:-1], 1).int()
    whole = draws.bytes(0, 2 * _LARGEST + 1, *shape).int()
    codes = _codes(fp8).to(whole.device)[exponent, whole]
    return codes, (exponent + _EXPONENTS[0]).double().exp2()
