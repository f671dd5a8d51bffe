"""The inputs of the fused writers, K store and Q quantisation, and their right bytes."""

from typing import Literal

import torch

from infercts.protocol import Needs
from reference import indexer
from suite.common.batching import (
    Requests,
)
from suite.common.case import ServingCase
from suite.common.drawing import Draws, draw_serving, inside
from suite.indexer.pool import BLOCKS, usual_layout

MODEL_HEADS, HEAD_SIZES = 32, (128, 64)
_MOST_INTERPRETED_VECTORS = 1200
_OTHER_DTYPE = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32}


class WriterCase(ServingCase, frozen=True, kw_only=True):
    requests: Requests
    heads: int = MODEL_HEADS
    rotary: int = 64
    sizes: tuple[int, int] = (-3, 3)  # the vectors' magnitudes, as powers of two
    zeros: bool = False  # whether some groups, and some whole vectors, are zero
    small_dtype: Literal["float32", "bfloat16"] = "float32"  # of the table
    other_weights: bool = False  # whether the weights have the other of those types
    head_size: int | None = None
    far: Literal["input", "output", "table"] = "output"  # what reaches huge offsets
    # For the K store alone.
    ratio: int = 1
    eps: float = 1e-6
    dropped: tuple[int, ...] = ()  # requests whose rows have negative slots, like padding
    layout: str | None = None
    block: int | None = None
    first_page: int = 0

    @property
    def positions(self):
        return torch.cat([torch.arange(end - new, end) for new, end in self.requests])

    def settled(self, context):
        return self.but(
            head_size=self.head_size or inside(HEAD_SIZES, context.scope.head_sizes)[0],
            layout=self.layout or usual_layout(context),
            block=self.block or inside(BLOCKS, context.scope.page_sizes)[0],
        )

    @property
    def needs(self):
        uses = {self.layout: True, "compression": self.ratio > 1, "padding": self.dropped}
        uses["other-head-counts"] = self.heads != MODEL_HEADS
        sizes = {"heads": self.heads}
        return Needs(self.features(uses), None, self.head_size, self.block, sizes=sizes)


class StoreCase(WriterCase, frozen=True, kw_only=True):
    @property
    def is_large(self):
        return len(self.positions) > _MOST_INTERPRETED_VECTORS


class QueryCase(WriterCase, frozen=True, kw_only=True):
    @property
    def is_large(self):
        return len(self.positions) * self.heads > _MOST_INTERPRETED_VECTORS


# Across each power of two from 2^17, with a table of the smaller type.
FAR_POSITIONS = {
    "requests": tuple((2, 2**power + 1) for power in range(17, 21)),
    "small_dtype": "bfloat16",
}


def draw_writer_case(kind, choose, context, layout=None):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope
    new_tokens = [choose([1, 2, 3, 7, 8, 9]) for _ in range(choose([1, 2, 3]))]
    return kind(
        requests=tuple((new, new + choose([0, 1, 30, 61, 62, 127, 250])) for new in new_tokens),
        heads=MODEL_HEADS if "other-head-counts" in scope.without else choose([32, 16, 64, 3]),
        sizes=choose([(-3, 3), (-14, -8), (5, 30)]),
        zeros=choose([False, True]),
        small_dtype=choose(["float32", "bfloat16"]),
        head_size=choose(inside(HEAD_SIZES, scope.head_sizes)),
        ratio=1 if "compression" in scope.without else choose([1, 2]),
        eps=choose([1e-6, 1e-5, 0.01]),
        layout=layout,
        block=choose(inside(BLOCKS, scope.page_sizes)),
        **draw_serving(choose, scope),
        other_weights=choose([False, True]),
    )


class Vectors:
    """bf16 vectors, one for each position or for each of its heads, and their right MXFP4 bytes.

    Where fp32's freedom could change a byte, the vector is drawn again. So bytes can be exact.
    """

    def __init__(self, case, seed, context):
        are_keys = isinstance(case, StoreCase)
        self.case, self.seed, self._draws = case, seed, Draws(seed)
        small, positions = getattr(torch, case.small_dtype), case.positions
        heads = 1 if are_keys else case.heads
        weighing = _OTHER_DTYPE[small] if case.other_weights else small
        self.norm = self._draws.normal(case.head_size).to(weighing) if are_keys else None
        self.weights = self._draws.normal(len(positions), heads).to(weighing)
        turned_at = positions - positions % case.ratio if are_keys else positions
        self._used_rows, row = turned_at.unique(return_inverse=True)
        self._table = self._draws.normal(len(self._used_rows), case.rotary).to(small)
        cos_sin = self._table[row].double().repeat_interleave(heads, 0)

        x = self._draw(len(cos_sin))
        values, scales, decided = self._bytes(x, cos_sin)
        while not decided.all():
            again = ~decided
            x[again] = self._draw(int(again.sum()))
            values[again], scales[again], decided[again] = self._bytes(x[again], cos_sin[again])
        shape = (len(positions),) if are_keys else (len(positions), heads)
        self.x, self.values, self.scales = (t.view(*shape, t.shape[1]) for t in (x, values, scales))

    def _draw(self, count):
        draws, groups = self._draws, self.case.head_size // 32
        x = draws.normal(count, groups, 32) * draws.uniform(-2, 2, count, groups, 1).exp2()
        x *= draws.uniform(*self.case.sizes, count, 1, 1).exp2()
        if self.case.zeros:
            x *= (draws.uniform(0, 1, count, groups, 1) > 0.3) * (draws.normal(count, 1, 1) > -1)
        return x.flatten(1).bfloat16()

    def _bytes(self, x, cos_sin):
        before = x.double(), x.double()
        if self.norm is not None:
            before = indexer.normalized(x.double(), self.norm.double(), self.case.eps)
        return indexer.quantized(indexer.rotated(before, cos_sin))

    def place_table(self, stage, name="cos_sin"):
        """Rows that no token is turned by are blank."""
        rows = max(16, *(end for _, end in self.case.requests))
        table = stage.blank((rows, self.case.rotary), self._table.dtype)
        table[self._used_rows] = self._table
        return stage.constant(name, table, far=self.case.far == "table")
