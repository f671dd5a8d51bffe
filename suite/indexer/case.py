"""What describes a step of logits or of layers, and how one is drawn."""

from typing import Literal

from infercts.protocol import Condition, Needs
from suite.common.batching import (
    Requests,
)
from suite.common.drawing import draw_serving, inside
from suite.indexer.pool import BLOCKS, CacheCase, draw_cache, usual_layout
from suite.indexer.vectors import HEAD_SIZES, MODEL_HEADS

LONGEST_DECODE = 8
USUAL_K = (512, 1024, 2048)
# Each layer is its role and its cache's ratio.
LOGITS_ALONE, DENSE = (("logits", 1),), (("dense", 1),)
TWO_LEVELS = (("source", 1), ("consumer", 1))
ALL_LAYERS = (("dense", 2), ("source", 1), ("consumer", 1), ("consumer", 1))
# Requests exactly as given, with no idle ones among them and no rows behind.
AS_GIVEN = (Condition.EMPTY_REQUESTS, Condition.PADDING)
_MOST_INTERPRETED_TILES = 500


class IndexerCase(CacheCase, frozen=True, kw_only=True):
    requests: Requests
    layers: tuple[tuple[str, int], ...] = LOGITS_ALONE
    pattern: str = "noise"
    magnitude: int = 0  # of the weights, as a power of two
    heads: int = MODEL_HEADS
    k: int = 32
    pool: int = 16  # candidate blocks
    candidate_block: int = 8
    own_caches: bool = False  # whether layers of one ratio have a cache each
    # None leaves these to the target and the backend's scope.
    head_size: int | None = None
    block: int | None = None
    layout: str | None = None
    fp4_dot: str | None = None
    # What the planner is asked for.
    splits: int | None = None
    logits_budget: int | None = None
    chunk_starts: tuple[int, ...] | None = None
    gather: bool | None = None
    gather_rows: int | None = None
    far: Literal["cache", "queries", "out"] = "cache"  # what reaches huge offsets
    first_page: int = 0
    shared_prefix: int = 0  # tokens that all requests start with, and share the pages of

    @property
    def operation(self):
        return "indexer_logits" if self.layers[0][0] == "logits" else "indexer_layer"

    @property
    def decodes(self):
        """How many requests come before the first prefill."""
        is_prefill = [new > LONGEST_DECODE for new, _ in self.requests]
        return [*is_prefill, True].index(True)

    @property
    def has_candidates(self):
        return any(role in ("source", "consumer") for role, _ in self.layers)

    @property
    def is_large(self):
        tiles = sum(-(-new // 2) * (2 + end // 64) for new, end in self.requests)
        return tiles * len(self.layers) > _MOST_INTERPRETED_TILES

    def at_ratio(self, ratio):
        return self.but(layers=tuple((role, ratio) for role, _ in self.layers))

    def settled(self, context):
        return self.but(
            head_size=self.head_size or inside(HEAD_SIZES, context.scope.head_sizes)[0],
            block=self.block or inside(BLOCKS, context.scope.page_sizes)[0],
            layout=self.layout or usual_layout(context),
            cache=self.cache_in(context.scope),
        )

    @property
    def conditions(self):
        """Engines capture decode steps alone."""
        has_prefill = self.decodes < len(self.requests)
        return super().conditions - ({Condition.GRAPH} if has_prefill else set())

    @property
    def needs(self):
        uses = {
            self.layout: True,
            f"{self.cache}-cache": True,
            "compression": any(ratio > 1 for _, ratio in self.layers),
            "other-head-counts": self.heads != MODEL_HEADS,
            "multi-query": any(new > 1 for new, _ in self.requests[: self.decodes]),
            "prefill": self.decodes < len(self.requests),
            "wide-scales": self.pattern == "wide"
            or (self.pattern, self.cache) == ("extremes", "mxfp4"),
            "candidates": self.has_candidates,
            "any-k": self.k not in USUAL_K,
            "padding": any(not new for new, _ in self.requests),
        }
        sizes = {"heads": self.heads, "k": self.k}
        return Needs(self.features(uses), None, self.head_size, self.block, sizes=sizes)


def draw_requests(choose, scope, contexts):
    """Decodes, of one length or of several, and then prefills."""
    lengths = [1] if "multi-query" in scope.without else [1, 2, 3, 4, 6]
    uniform = choose([[length] for length in lengths] + [lengths] * 2)
    new_tokens = [choose(uniform) for _ in range(choose([1, 2, 3]))]
    if "prefill" not in scope.without:
        prefills = choose([[], [], [9], [10, 13]])
        new_tokens = prefills if prefills and choose([False, True]) else new_tokens + prefills
    return tuple((new, new + choose(contexts)) for new in new_tokens)


def draw_arrangement(choose, scope, layouts):
    """The fields that no result may depend on."""
    return {
        "block": choose(inside(BLOCKS, scope.page_sizes)),
        "layout": choose([kind for kind in layouts if kind not in scope.without] or [None]),
        "splits": choose([None, 1, 2, 3, 7]),
        "logits_budget": choose([None, 4000, 10_000]),
        "gather": choose([None, True, False]),
        "gather_rows": choose([None, 4, 7]),
        **draw_serving(choose, scope),
    }


def draw_case(choose, context, *, selects, layouts=(None,), long=False):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope
    ratio = 1 if "compression" in scope.without else choose([1, 2])
    roles = [("logits",)]
    if selects:
        with_candidates = [("source", "consumer"), ("consumer",), ("source",)]
        roles = [("dense",), *with_candidates * ("candidates" not in scope.without)]
    contexts = [1000, 2047, 4096, 6001] if long else [5, 0, 1, 31, 62, 63, 64, 100, 127, 128, 190]
    k, pool, block = choose([(8, 4, 8), (1, 2, 4), (5, 2, 8), (24, 4, 16), (32, 16, 8)])
    if "any-k" in scope.without:
        k, pool, block = 512, 128, 8
    patterns = ["noise", "exact", "negative", "ties"]
    patterns += ["wide"] * (not selects and "wide-scales" not in scope.without)
    return IndexerCase(
        requests=draw_requests(choose, scope, contexts),
        layers=tuple((role, ratio) for role in choose(roles)),
        pattern=choose(patterns),
        heads=MODEL_HEADS if "other-head-counts" in scope.without else choose([32, 32, 16, 64, 24]),
        k=k,
        pool=pool,
        candidate_block=block,
        own_caches=choose([False, True]),
        head_size=choose(inside(HEAD_SIZES, scope.head_sizes)),
        **draw_arrangement(choose, scope, layouts),
        magnitude=choose([0, 0, -30, 30]),
        cache=draw_cache(choose, scope),
    )
