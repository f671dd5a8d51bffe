"""Matrices of any height, made of a few distinct rows in a shuffled order.

So the oracle's work does not grow with M or N, and every element of an output is still checked.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from reference import quantized

_MOST_ROWS, _LEAST_ROWS, _MOST_ELEMENTS = 210, 15, 2**17
_KINDS_OF_BLOCK, _BLOCK_ROWS = 5, 128


def distinct_rows(depth):
    """A multiple of 5."""
    return min(max(_MOST_ELEMENTS // depth // _KINDS_OF_BLOCK * 5, _LEAST_ROWS), _MOST_ROWS)


def scale_grid(format, rows, depth):
    """The shape of the scales of so many distinct rows. Square blocks come in five kinds."""
    down, across = quantized.BLOCKS[format]
    kinds = {0: 1, 1: rows, _BLOCK_ROWS: _KINDS_OF_BLOCK}[down]
    return kinds, -(-depth // across) if across else 1


def shuffled(draws, choices, count):
    """Each choice comes once before any comes again."""
    turns = draws.uniform(0, 1, -(-count // choices), choices).argsort()
    return turns.flatten()[:count]


@dataclass
class Rows:
    """The distinct rows, as they are stored."""

    format: str | None  # None for a 16-bit type
    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None

    @cached_property
    def numbers(self):
        if self.format is None:
            return self.values.double()
        if self.format != "fp8-block":
            return quantized.dequantize(self.values, self.scales, self.format, self.global_scale)
        own = self.scales.repeat_interleave(len(self.values) // _KINDS_OF_BLOCK, 0)
        return quantized.dequantize(self.values, own, "fp8-group")

    def order(self, draws, count):
        """For `count` rows: which distinct one each is, and which row of scales each block has."""
        if self.format == "fp8-block":
            members = len(self.values) // _KINDS_OF_BLOCK
            kinds = shuffled(draws, _KINDS_OF_BLOCK, -(-count // _BLOCK_ROWS))
            first = kinds.repeat_interleave(_BLOCK_ROWS)[:count] * members
            return first + shuffled(draws, members, count), kinds
        rows = shuffled(draws, len(self.values), count)
        return rows, rows.new_zeros(1) if self.format == "fp8-tensor" else rows


def gathered(rows, index, out=None):
    """rows[index], for fp8 too."""
    as_bytes = rows.view(torch.uint8)
    into = None if out is None else out.view(torch.uint8).view(-1, as_bytes.shape[1])
    found = torch.index_select(as_bytes, 0, index.flatten(), out=into)
    return found.view(rows.dtype).view(*index.shape, rows.shape[1])
