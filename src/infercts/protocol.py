"""What a backend implements: operations, their records, and the scope it may declare.

docs/backends.md is the manual. Records may gain fields, so build them by keyword.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from infercts.targets import Target

    Allocator = Callable[[Sequence[int], dtype], Tensor]

_PAGE_FEATURES = ("natural", "preshuffled", "compression", "other-head-counts")
_STEP_FEATURES = (*_PAGE_FEATURES, "multi-query", "prefill")
# Each operation, with the features that a backend may declare itself to be without.
OPERATIONS: dict[str, tuple[str, ...]] = {
    "paged_attention": (
        "multi-query",
        "prefill",
        "diffkv",
        "fp8-cache",
        "window",
        "softcap",
        "sinks",
    ),
    "sconv_seq_metadata": (),
    "sconv": ("silu", "residual"),
    "mxfp4_quantize": (),
    "topk": ("any-k", "negative-lengths"),
    "indexer_k_store": _PAGE_FEATURES,
    "indexer_q_quantize": ("other-head-counts",),
    "indexer_logits": (*_STEP_FEATURES, "wide-scales"),
    "indexer_layer": (*_STEP_FEATURES, "candidates", "any-k"),
}


class Unsupported(Exception):
    """Raised by an operation for input it cannot take. The run is then `incomplete`."""


class Condition(str, Enum):
    """A serving condition: something that engines do to a kernel and unit tests do not."""

    SHUFFLED_PAGES = "shuffled-pages"
    STRIDED_CACHE = "strided-cache"
    STRIDED_IO = "strided-io"
    ODD_STRIDES = "odd-strides"
    POISON = "poison"
    GUARDS = "guards"
    CONST_INPUTS = "const-inputs"
    DIRTY_SCRATCH = "dirty-scratch"
    EMPTY_REQUESTS = "empty-requests"
    PADDING = "padding"
    HUGE_OFFSETS = "huge-offsets"
    REUSE = "reuse"
    GRAPH = "graph"


class Scope(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The inputs that one operation takes. None means any."""

    dtypes: tuple[Literal["float16", "bfloat16", "float32"], ...] | None = None
    head_sizes: tuple[int | tuple[int, int], ...] | None = None  # a pair is (K, V)
    page_sizes: tuple[int, ...] | None = None
    without: tuple[str, ...] = ()  # features and serving conditions


@dataclass(frozen=True)
class AttentionBatch:
    """S requests, packed into the token rows of q and out."""

    query_start_loc: Tensor  # int32 [S + 1], cumulative; later rows are padding
    seq_lens: Tensor  # int32 [S], keys of each request, its new tokens included
    block_table: Tensor  # int32 [S, pages of the longest request or more]
    max_query_len: int  # upper bounds, not always reached
    max_seq_len: int


@dataclass(frozen=True)
class Scoring:
    """How queries weigh keys. None means unused."""

    scale: float
    window: int | None = None  # visible keys, the query's own included
    softcap: float | None = None
    sinks: Tensor | None = None  # fp32 [Hq]
    k_descale: Tensor | None = None  # fp32 scalars, for fp8 caches
    v_descale: Tensor | None = None


@dataclass(frozen=True)
class SconvBatch:
    """Where each of T token rows lies in its request and in the paged state."""

    positions: Tensor  # int64 [T]
    block_table: Tensor  # int32 [S, pages]
    slot_mapping: Tensor  # int64 [T], negative in padding rows
    seq_idx: Tensor  # int32 [T], the row's request
    query_start: Tensor  # int32 [T], that request's first row


@dataclass(frozen=True)
class SconvStream:
    """One of the convolutions that share a state, and its columns there."""

    offset: int
    width: int
    activation: Literal["silu"] | None = None
    residual: bool = True


@dataclass(frozen=True)
class PageLayout:
    """The order of the bytes in a page of MXFP4 keys."""

    kind: Literal["natural", "preshuffled", "own"]  # "own" is that of `pack_indexer_cache`
    heads: int  # of the queries that read the pages, on which the preshuffled order depends

    def tile(self, head_size: int) -> int | None:
        """How many entries are shuffled together. None unless preshuffled."""
        if self.kind != "preshuffled":
            return None
        return 32 if self.heads >= 32 or head_size <= 64 else 16


@dataclass(frozen=True)
class IndexerQueries:
    """T rows of H query heads, in MXFP4."""

    values: Tensor  # uint8 [T, H, D / 2]
    scales: Tensor  # uint8 [T, H, D / 32]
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


@dataclass(frozen=True)
class Planning:
    """What a backend's planner is given, once a step."""

    target: Target  # the hardware to plan for
    workspace: Allocator  # (shape, dtype) to dirty memory, at the same address in every step
    # The rest is what the case would like, or None. A backend may ignore all of it.
    splits: int | None = None  # segments of attention, or slices of a row's logits
    logits_budget: int | None = None  # bytes of logits that a prefill launch may hold
    chunk_starts: tuple[int, ...] | None = None  # the rows at which prefill chunks begin
    gather: bool | None = None  # whether consumers gather their candidates, or mask the rest
    gather_rows: int | None = None  # the most rows in a prefill's gather launch
