"""What describes a convolution case, and how one is drawn."""

from typing import Literal

from infercts.protocol import Needs
from suite.common.batching import (
    Requests,
)
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside

_MOST_INTERPRETED_TILES = 60
WIDTHS = (32, 1, 8, 24, 100, 128)
PAGE_SIZES = (4, 5, 8, 16)


class SconvCase(ServingCase, frozen=True, kw_only=True):
    requests: Requests
    heads: int = 2
    taps: int = 4
    others: tuple[int, int] = (16, 80)  # other streams' columns, before and behind this one's
    dropped: tuple[int, ...] = ()  # requests whose rows have negative slots, like padding
    extreme: bool = False  # whether x spans the type's range
    gain: float = 1.0  # of the weights
    # None leaves these five to the backend's scope.
    width: int | None = None
    dtype: str | None = None
    page_size: int | None = None
    silu: bool | None = None
    residual: bool | None = None
    far: Literal["state", "x", "out"] = "state"  # what reaches huge offsets
    contiguous: Literal["x", "out"] | None = None  # the one tensor that is left without gaps
    first_page: int = 0

    @property
    def is_large(self):
        tiles = sum(new for new, _ in self.requests) / 8 * -(-self.heads * self.width // 256)
        return tiles > _MOST_INTERPRETED_TILES

    def settled(self, context):
        scope = context.scope
        page_sizes = inside(PAGE_SIZES, scope.page_sizes)
        roomy = [size for size in page_sizes if size >= self.taps]
        return self.but(
            width=self.width or inside(WIDTHS, scope.head_sizes)[0],
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
            page_size=self.page_size or (roomy or [self.taps])[0],
            silu="silu" not in scope.without if self.silu is None else self.silu,
            residual="residual" not in scope.without if self.residual is None else self.residual,
        )

    @property
    def needs(self):
        uses = {"silu": self.silu, "residual": self.residual, "padding": self.dropped}
        uses["empty-requests"] = any(not new for new, _ in self.requests)
        sizes = {"heads": self.heads, "width": self.width, "taps": self.taps}
        return Needs(self.features(uses), self.dtype, self.width, self.page_size, sizes=sizes)


def draw_case(choose, context):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope
    page_size = choose(inside(PAGE_SIZES, scope.page_sizes))
    new_tokens = [choose([1, 2, 3, 4, 7, 8, 9, 21]) for _ in range(choose([1, 2, 3, 5]))]
    return SconvCase(
        requests=tuple((new, new + choose([0, 1, 2, 3, 4, 7, 16, 101])) for new in new_tokens),
        heads=choose([1, 2, 3]),
        taps=choose([taps for taps in (4, 1, 2, 3, 5, 8) if taps <= page_size]),
        others=(choose([0, 16, 48, 512, 3, 100]), choose([0, 16, 5])),
        width=choose(inside(WIDTHS, scope.head_sizes)),
        dtype=choose(inside(DTYPES, scope.dtypes)),
        page_size=page_size,
        silu="silu" not in scope.without and choose([False, True]),
        residual="residual" not in scope.without and choose([False, True]),
        **draw_serving(choose, scope),
    )
