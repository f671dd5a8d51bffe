"""The inputs of the fused writers, K store and Q quantisation, and their right bytes."""

from typing import Literal

import torch

from infercts.protocol import Needs
from infercts.protocol.indexer import Rotary
from reference import indexer, indexer_fp8
from suite.common.batching import (
    Requests,
)
from suite.common.drawing import Draws, draw_serving, inside
from suite.indexer.checks import bits_that_count
from suite.indexer.pool import BLOCKS, CacheCase, draw_cache, usual_layout

MODEL_HEADS, HEAD_SIZES = 32, (128, 64)
_MOST_INTERPRETED_VECTORS = 1200
_OTHER_DTYPE = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32}


class WriterCase(CacheCase, frozen=True, kw_only=True):
    requests: Requests
    heads: int = MODEL_HEADS
    rotary: int = 64
    turns: Rotary = "last-pairs"  # the other two are DeepSeek V3.2's form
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

    @property
    def is_v32(self):
        """That form is fp8, with an entry for every token, and its keys' norm is LayerNorm."""
        return self.turns != "last-pairs"

    @property
    def form(self):
        """A writer gets this keyword only in the forms that it has opted in to."""
        return {"rotary": self.turns} if self.is_v32 else {}

    def settled(self, context):
        return self.but(
            cache="fp8" if self.is_v32 else self.cache_in(context.scope),
            ratio=1 if self.is_v32 else self.ratio,
            head_size=self.head_size or inside(HEAD_SIZES, context.scope.head_sizes)[0],
            layout=self.layout or usual_layout(context),
            block=self.block or inside(BLOCKS, context.scope.page_sizes)[0],
        )

    @property
    def needs(self):
        uses = {self.layout: True, "compression": self.ratio > 1, "padding": self.dropped}
        uses |= {f"{self.cache}-cache": True, self.turns: self.is_v32}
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
    case = kind(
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
        cache=draw_cache(choose, scope),
    )
    forms = ["last-pairs", *(x for x in ("first-pairs", "first-halves") if x in scope.opt_in)]
    return case.but(turns=choose(forms)) if case.cache else case


class Vectors:
    """bf16 vectors, one for each position or for each of its heads, and their right bytes.

    A vector is drawn again where a writer's freedom could change an MXFP4 byte, or an fp8 scale.
    With MXFP4, `leeway` masks the bits of `values` and `scales` that count. With fp8 those hold
    the least codes that are right, and `leeway` the greatest.
    """

    def __init__(self, case, seed, context):
        are_keys = isinstance(case, StoreCase)
        self.case, self.seed, self._draws = case, seed, Draws(seed)
        self.fp8 = case.fp8_on(context.target)
        small, positions = getattr(torch, case.small_dtype), case.positions
        heads = 1 if are_keys else case.heads
        weighing = _OTHER_DTYPE[small] if case.other_weights else small
        self.norm = self._draws.normal(case.head_size).to(weighing) if are_keys else None
        has_bias = are_keys and case.is_v32
        self.bias = self._draws.normal(case.head_size).to(weighing) if has_bias else None
        self.weights = self._draws.normal(len(positions), heads).to(weighing)
        turned_at = positions - positions % case.ratio if are_keys else positions
        self._used_rows, row = turned_at.unique(return_inverse=True)
        self._table = self._draws.normal(len(self._used_rows), case.rotary).to(small)
        cos_sin = self._table[row].double().repeat_interleave(heads, 0)

        x = self._draw(len(cos_sin))
        parts = self._bytes(x, cos_sin)
        *written, decided = parts
        while not decided.all():
            again = ~decided
            x[again] = self._draw(int(again.sum()))
            for whole, rows in zip(parts, self._bytes(x[again], cos_sin[again]), strict=True):
                whole[again] = rows
        shape = (len(positions),) if are_keys else (len(positions), heads)
        self.x, self.values, self.scales, *rest = (
            t.view(*shape, t.shape[1]) for t in (x, *written)
        )
        self.leeway = (
            (*rest, self.scales) if self.fp8 else bits_that_count(self.values, self.scales)
        )

    def _draw(self, count):
        draws, groups = self._draws, self.case.head_size // 32
        x = draws.normal(count, groups, 32) * draws.uniform(-2, 2, count, groups, 1).exp2()
        if self.case.is_v32:
            x += 2 * draws.normal(count, 1, 1)  # a mean, for the norm to take out
        x *= draws.uniform(*self.case.sizes, count, 1, 1).exp2()
        if self.case.zeros:
            x *= (draws.uniform(0, 1, count, groups, 1) > 0.3) * (draws.normal(count, 1, 1) > -1)
        return x.flatten(1).bfloat16()

    def _bytes(self, x, cos_sin):
        """Values, scales, with fp8 the greatest values, and whether each vector is decided."""
        norm, bias = (None if t is None else t.double() for t in (self.norm, self.bias))
        form = {"eps": self.case.eps, "rotary": self.case.turns, "for_fp8": bool(self.fp8)}
        ready = indexer.prepared(x.double(), cos_sin, norm=norm, bias=bias, **form)
        if not self.fp8:
            return indexer.quantized(ready)
        scale, greatest_scale = indexer_fp8.scale_range(ready, self.fp8)
        least, greatest = indexer_fp8.code_range(ready, scale, self.fp8)
        return least, indexer_fp8.scale_bytes(scale), greatest, (scale == greatest_scale)[:, 0]

    def place_table(self, stage, name="cos_sin"):
        """Rows that no token is turned by are blank."""
        rows = max(16, *(end for _, end in self.case.requests))
        table = stage.blank((rows, self.case.rotary), self._table.dtype)
        table[self._used_rows] = self._table
        return stage.constant(name, table, far=self.case.far == "table")
