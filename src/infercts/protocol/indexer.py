"""The sparse indexer, with a cache in MXFP4 or fp8. docs/indexer.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

# Which columns of a head the writers rotate, and whether they pair neighbours or the two halves.
Rotary = Literal["last-pairs", "first-pairs", "first-halves"]

_HEAD_FEATURES = ("mxfp4-cache", "other-head-counts")
_PAGE_FEATURES = ("natural", "preshuffled", "compression", *_HEAD_FEATURES)
_STEP_FEATURES = (*_PAGE_FEATURES, "multi-query", "prefill")
_FP8 = ("fp8-cache",)
_FP8_WRITERS = (*_FP8, "first-pairs", "first-halves")
FAMILY = Family(
    description="the sparse indexer",
    operations={
        "mxfp4_quantize": Contract(),
        "topk": Contract(features=("any-k", "negative-lengths"), sizes=("k",)),
        "indexer_k_store": Contract(features=_PAGE_FEATURES, opt_in=_FP8_WRITERS, sizes=("heads",)),
        "indexer_q_quantize": Contract(
            features=_HEAD_FEATURES, opt_in=_FP8_WRITERS, sizes=("heads",)
        ),
        "indexer_logits": Contract(
            features=(*_STEP_FEATURES, "wide-scales"), opt_in=_FP8, sizes=("heads",)
        ),
        "indexer_layer": Contract(
            features=(*_STEP_FEATURES, "candidates", "any-k"), opt_in=_FP8, sizes=("heads", "k")
        ),
    },
    hooks=("plan_indexer", "pack_indexer_cache"),
)


@dataclass(frozen=True)
class PageLayout:
    """The order of the bytes in a page of keys."""

    kind: Literal["natural", "preshuffled", "own"]  # "own" is that of `pack_indexer_cache`
    heads: int  # of the queries that read the pages, on which the preshuffled order depends
    fp8: Literal["e4m3fn", "e4m3fnuz"] | None = None  # the keys' type, or None for MXFP4

    def tile(self, head_size: int) -> int | None:
        """How many entries are shuffled together. None unless preshuffled."""
        if self.kind != "preshuffled":
            return None
        return 32 if not self.fp8 and (self.heads >= 32 or head_size <= 64) else 16


@dataclass(frozen=True)
class IndexerQueries:
    """T rows of H query heads, in the cache's format."""

    values: Tensor  # uint8 [T, H, D / 2], or fp8 [T, H, D]
    scales: Tensor | None  # uint8 [T, H, D / 32]; None with fp8, whose scales are in the weights
    weights: Tensor  # fp32 [T, H]


@dataclass(frozen=True)
class IndexerBatch:
    """S requests packed into T rows, over a cache that keeps one entry for `ratio` tokens."""

    query_start_loc: Tensor  # int32 [S + 1], cumulative; later rows are padding
    seq_lens: Tensor  # int32 [S], tokens of each request, its new ones included
    block_table: Tensor  # int32 [S, pages]
    ends: Tensor  # int32 [T], the entries that each row sees; 0 in padding rows
    ratio: int
    num_decodes: int  # the first so many requests are decodes, and the rest prefills
    max_query_len: int  # upper bounds, not always reached
    max_seq_len: int


@dataclass(frozen=True)
class Selection:
    """What a step's layers select. The source and its consumers share one of these."""

    k: int
    candidates: Tensor | None = None  # int32 [T, P], block ids padded with -1
    block: int = 8  # entries in a candidate block
