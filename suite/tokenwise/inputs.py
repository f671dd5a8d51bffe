"""Rows of activations, as models make them and at the edges of what a type holds."""

import torch

_LARGE = {torch.float16: 2.0**9, torch.bfloat16: 2.0**40}  # whose squares overflow in fp16


def by_turns(draws, kinds, count):
    """Row n comes from the nth kind, from a drawn start. Each kind is all the rows, as a tensor."""
    turn = (torch.arange(count) + draws.python.randrange(len(kinds))) % len(kinds)
    return torch.stack(kinds)[turn, torch.arange(count)]


def picked(draws, options, *shape):
    return torch.tensor(options, dtype=torch.float64)[draws.bytes(0, len(options), *shape).long()]


def sizes(draws, least, most, *shape):
    """Powers of two with exponents in that range."""
    return draws.uniform(least, most, *shape).round().exp2()


def large(dtype):
    return _LARGE[dtype]


def gates(draws, *shape):
    """Most lie on the curve. Some are 0, and some lie where an exp overflows."""
    kind, near = draws.bytes(0, 16, *shape), 3 * draws.normal(*shape)
    return draws.uniform(-100, 100, *shape).where(kind == 0, near).masked_fill(kind == 1, 0)


def factors(draws, size, *shape):
    """Half are powers of two, by which a rounding before the product changes nothing."""
    plain = draws.uniform(-size, size, *shape)
    powers = plain.sign() * plain.abs().log2().floor().exp2()
    return plain.where(draws.bytes(0, 2, *shape) == 0, powers)


def every_value(draws, dtype, most, *shape):
    """Each 16-bit value up to that magnitude, shuffled, and repeated to fill the shape."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[every.double().abs() <= most]
    return every[draws.permutation(torch.Size(shape).numel()) % len(every)].view(shape)
