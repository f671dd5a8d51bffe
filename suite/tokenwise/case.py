"""What the family's cases share: a number of tokens, each with a row of its own."""

import math

from infercts.protocol import Condition
from suite.common.axes import PADDING, REUSE, STRIDES, listed, values, without
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, inside

_MOST_INTERPRETED = 150_000  # elements


class TokenCase(ServingCase, frozen=True, kw_only=True):
    """A field that is None leaves the choice to the backend's scope, unless it says otherwise."""

    tokens: int = 43
    dtype: str | None = None
    far: str | None = None  # the tensor that reaches huge offsets on a GPU; None for the first
    contiguous: str | None = None  # the one tensor that is left without gaps; None for none
    fused: bool = False  # gaps between tokens only, as in views of a fused projection

    @property
    def row(self):
        """The shape of one token's largest input."""
        raise NotImplementedError

    @property
    def shape(self):
        """Of the largest tensor, by which `--cases` limits a case."""
        return self.tokens, *self.row

    @property
    def distinct(self):
        """Later tokens repeat these, which spares the oracle. A prime matches no tile."""
        return min(self.tokens, 67 if math.prod(self.row) <= 4096 else 13)

    @property
    def is_large(self):
        return self.tokens * math.prod(self.row) > _MOST_INTERPRETED

    def settled(self, context):
        return self.but(dtype=self.dtype or inside(DTYPES, context.scope.dtypes)[0])


def first_allowed(context, *features):
    """Of an operation's modes. A scope that has none of them gets the last, and says so."""
    return next((name for name in features if name not in context.scope.without), features[-1])


def cost(case):
    return case.tokens * math.prod(case.row) / 1.5e6


TOKENS = values("tokens", 1, 7, 40, 300, 1100)
DTYPE = listed("dtypes", "dtype", *DTYPES)
SERVING = {
    "strides": STRIDES
    | {"fused": lambda case: without(Condition.HUGE_OFFSETS)(case).but(fused=True)},
    "padding": PADDING,
    "buffers": REUSE,
}
