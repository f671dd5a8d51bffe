"""Rows of scores on which a top-k goes wrong. Each pattern gives one row, in float64."""

import torch

_ULP = 2.0**-23


def noise(draws, length, k):
    return draws.normal(length)


def one_bin(draws, length, k):
    """https://github.com/vllm-project/vllm/issues/51782"""
    return draws.uniform(1.0, 1.245, length)


def last_bits(draws, length, k):
    """Adjacent floats, of one sign or the other, among a few far larger and smaller ones."""
    scores = (1 + _ULP * draws.permutation(length).double()) * draws.python.choice([1, -1, 2.0**40])
    outliers = draws.permutation(length)[: min(k, length) // 8]
    scores[outliers] = draws.normal(len(outliers)) * 1e20
    return scores


def mostly_zero(draws, length, k):
    """https://github.com/sgl-project/sglang/pull/30645"""
    return draws.uniform(0.1, 1, length) * (draws.permutation(length) < min(100, k // 2))


def few_values(draws, length, k):
    return (draws.normal(length) * draws.python.choice([0.6, 3])).round()


def all_equal(draws, length, k):
    return torch.full((length,), draws.python.choice([0.0, -2.5, 7.0]), dtype=torch.float64)


def negative(draws, length, k):
    return -draws.uniform(0, draws.python.choice([2, 120]), length).exp2()


def around_zero(draws, length, k):
    """The k-th best is among zeros of both signs, subnormals and the least normals."""
    tiny = draws.normal(length).round() * draws.uniform(-149, -120, length).floor().exp2()
    return torch.where(draws.permutation(length) < 3 * k, tiny, -1.0)


def whole_range(draws, length, k):
    return draws.normal(length).sign() * draws.uniform(-149, 127.9, length).exp2()


def infinities(draws, length, k):
    """Fewer than k scores above -inf, or more than k at +inf, or some of each."""
    above, at_most = draws.python.choice(
        [(k // 2, k // 8), (length, 2 * k), (2 * k, k // 2), (0, 0)]
    )
    order = draws.permutation(length)
    scores = torch.where(order < above, draws.normal(length), -torch.inf)
    scores[order == above - 1] = torch.finfo(torch.float32).min
    return scores.masked_fill(order < at_most, torch.inf)


def nans(draws, length, k):
    """https://github.com/vllm-project/vllm/pull/49714"""
    count = draws.python.choice([1, k // 2, 2 * k, length, 0])
    signed_nan = torch.full((length,), torch.nan, dtype=torch.float64).copysign(
        draws.normal(length)
    )
    return torch.where(draws.permutation(length) < count, signed_nan, draws.normal(length))


def ramp(draws, length, k):
    """The best are all at one end."""
    return draws.normal(length).sort(descending=draws.python.random() < 0.5).values


def comb(draws, length, k):
    """The best are a power of two apart, so they fall to few lanes of a kernel."""
    step = draws.python.choice([2, 32, 256, 1024, 4096])
    return draws.uniform(0, 1, length) - (torch.arange(length) + 5) % step


def stripes(draws, length, k):
    """The best fill every fourth stripe, so they fall to few of the programs that share a row."""
    stripe = torch.arange(length) // draws.python.choice([16, 16, 128, 1024])
    return draws.normal(length) + 3 * (stripe % 4 == draws.python.randrange(4))


def edges(draws, length, k):
    """The best are the first, the last, and those on either side of each multiple of 1024."""
    column = torch.arange(length)
    at_edge = ((column + 1) % 1024 < 2) | (column == length - 1)
    return draws.normal(length) + 8 * at_edge


PATTERNS = {
    pattern.__name__.replace("_", "-"): pattern
    for pattern in (
        *(noise, one_bin, last_bits, mostly_zero, few_values, all_equal, negative, around_zero),
        *(whole_range, infinities, nans, ramp, comb, stripes, edges),
    )
}
