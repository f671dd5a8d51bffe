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

    dtypes: tuple[Literal["float16", "bfloat16"], ...] | None = None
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
class Planning:
    """What a backend's planner is given, once a step."""

    target: Target  # the hardware to plan for
    workspace: Allocator  # (shape, dtype) to dirty memory, at the same address in every step
    splits: int | None = None  # the segments that the case asks for; a backend may ignore it
