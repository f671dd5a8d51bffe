"""What describes an attention case, and how one is drawn."""

from typing import Literal

from infercts.protocol import Needs
from suite.common.batching import (
    Requests,
)
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside

LONGEST_VERIFY = 16  # a longer query is a prefill
_MOST_INTERPRETED_KEYS = 10_000
HEAD_SIZES = (128, 32, 64, 80, 96, 256, (192, 128), (64, 128), (96, 40))
PAGE_SIZES = (16, 32, 48, 64, 256)


class AttentionCase(ServingCase, frozen=True, kw_only=True):
    requests: Requests
    pattern: str = "needles"  # a function of suite.attention.patterns
    heads: tuple[int, int] = (8, 2)  # query, KV
    # None leaves these three to the backend's scope.
    head_size: int | tuple[int, int] | None = None
    dtype: str | None = None
    page_size: int | None = None
    fp8: bool = False
    fp8_queries: bool = False  # which come with an fp8 cache, whatever `fp8` says
    descales: tuple[float, float] | None = None  # None for those that fill fp8's range
    scale: float | None = None
    window: int | None = None
    chunk: int | None = None  # in place of a window; it is rounded up to whole pages
    softcap: float | None = None
    sinks: bool = False
    splits: int | None = None  # None for the backend's own policy
    units: int | None = None  # compute units to plan for, in place of the target's
    pool: Literal["fused", "interleaved", "separate", "alike"] = "fused"
    far: Literal["cache", "q", "out"] = "cache"  # what reaches huge offsets
    contiguous: Literal["q", "out"] | None = None  # the one tensor that is left without gaps
    first_page: int = 0
    shared_prefix: int = 0  # tokens that all requests start with, and share the pages of
    window_before: int | None = None  # of a layer that has just run with the same batch
    fills_graph: bool = False  # whether padding gives it max_query_len rows for every request
    repeats: bool = False  # whether some requests of one size have the same numbers, to save time
    forgotten: int = 0  # earlier keys of every request, which no query may see; whole chunks

    @property
    def sizes(self):
        """(K, V)."""
        return self.head_size if isinstance(self.head_size, tuple) else (self.head_size,) * 2

    @property
    def longest_query(self):
        return max((new for new, _ in self.requests), default=0)

    def first_visible(self, position):
        if self.chunk:
            return position - position % self.chunk
        return max(0, position - self.window + 1) if self.window else 0

    @property
    def is_large(self):
        row_blocks = [-(-new * self.heads[0] // self.heads[1] // 128) for new, _ in self.requests]
        keys = sum(n * keys for n, (_, keys) in zip(row_blocks, self.requests, strict=True))
        keys += self.forgotten  # a kernel may walk over them
        is_crowded = len(self.requests) > 40 or len(self.requests) * self.heads[0] > 600
        return keys * self.heads[1] > _MOST_INTERPRETED_KEYS or is_crowded

    def settled(self, context):
        scope = context.scope
        page_size = self.page_size or inside(PAGE_SIZES, scope.page_sizes)[0]
        return self.but(
            fp8=self.fp8 or self.fp8_queries,
            chunk=self.chunk and -(-self.chunk // page_size) * page_size,
            head_size=self.head_size or _head_sizes(scope)[0],
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
            page_size=page_size,
        )

    def unavailable_on(self, target):
        return f"{target.arch} has no fp8" if self.fp8 and target.fp8 is None else None

    @property
    def needs(self):
        uses = {
            "multi-query": any(1 < new <= LONGEST_VERIFY for new, _ in self.requests),
            "prefill": self.longest_query > LONGEST_VERIFY,
            "diffkv": self.sizes[0] != self.sizes[1],
            "fp8-cache": self.fp8 and not self.fp8_queries,
            "fp8-queries": self.fp8_queries,
            "chunk": self.chunk,
            "window": bool(self.window or self.window_before),
            "softcap": self.softcap is not None,
            "sinks": self.sinks,
            "empty-requests": any(not new for new, _ in self.requests),
        }
        sizes = {
            "heads": self.heads[0],
            "kv_heads": self.heads[1],
            "group": self.heads[0] // self.heads[1],
            "k_size": self.sizes[0],
            "requests": len(self.requests),
            "query_len": self.longest_query,
            "seq_len": self.forgotten + max((keys for _, keys in self.requests), default=0),
        }
        formats = [f"fp8-to-{self.dtype}"] * self.fp8_queries
        features = self.features(uses)
        return Needs(features, self.dtype, self.head_size, self.page_size, formats, sizes)


def _head_sizes(scope):
    sizes = inside(HEAD_SIZES, scope.head_sizes)
    return [s for s in sizes if isinstance(s, int) or "diffkv" not in scope.without] or sizes


def draw_case(choose, context, long=False):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope

    def optional(feature, absent, *options):
        return absent if feature in scope.without else choose([absent, absent, *options])

    queries = [1]
    queries += [] if "multi-query" in scope.without else [2, 3, 4, 8, 9, 16]
    queries += [] if "prefill" in scope.without else [17, 33, 130 if long else 40]
    queries = queries[: choose([1, 5, len(queries)])]
    if long:
        contexts = choose([range(1000, 5000), range(8000, 12000), (4095, 4096, 8191, 8192)])
    else:
        contexts = choose([range(70), range(300), (0, 15, 16, 31, 63, 64, 127, 128, 255)])
    new_tokens = [choose(queries) for _ in range(choose([1, 2, 3, 4]))]
    kv_heads = choose([1, 2, 3])
    # The interpreter takes milliseconds a program, and a program is one segment of one head.
    few_programs = long or kv_heads * sum(new_tokens) <= 12
    case = AttentionCase(
        requests=tuple((new, new + choose(contexts)) for new in new_tokens),
        pattern=choose(["noise", "needles", "census", "ramp", "offset"]),
        heads=(kv_heads * choose([1, 2, 3, 4, 5, 8] if few_programs else [1, 2, 3]), kv_heads),
        head_size=choose(_head_sizes(scope)),
        dtype=choose(inside(DTYPES, scope.dtypes)),
        page_size=choose(inside(PAGE_SIZES, scope.page_sizes)),
        fp8=optional("fp8-cache", False, context.target.fp8 is not None),
        window=optional("window", None, choose(range(1, 3000 if long else 150))),
        softcap=optional("softcap", None, choose([30.0, 2.5])),
        sinks=optional("sinks", False, True),
        splits=choose([1, None, 3, 16, 64] if few_programs else [1, 3]),
        pool=choose(["fused", "interleaved", "separate"]),
        **draw_serving(choose, scope),
    )
    if "fp8-queries" in scope.opt_in and context.target.fp8 and choose([False] * 4 + [True]):
        case = case.but(fp8_queries=True)
    if "chunk" in scope.opt_in and not case.window and choose([False] * 3 + [True]):
        case = case.but(chunk=choose(range(1, 3000 if long else 150)))
    return case
