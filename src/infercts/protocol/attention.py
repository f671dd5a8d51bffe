"""Paged attention. docs/attention.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

FAMILY = Family(
    description="paged attention",
    operations={
        "paged_attention": Contract(
            features=(
                "multi-query",
                "prefill",
                "diffkv",
                "fp8-cache",
                "window",
                "softcap",
                "sinks",
            ),
            opt_in=("fp8-queries", "chunk"),
            sizes=("heads", "kv_heads", "group", "k_size", "requests", "query_len", "seq_len"),
            formats=("fp8-to-bfloat16", "fp8-to-float16"),  # of fp8 queries, and of their output
            roundings=("16-bit-partials", "fp8-weights", "short-accumulator"),
        ),
    },
    hooks=("plan_attention", "pack_kv_cache"),
)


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
    q_descale: Tensor | None = None  # likewise, for fp8 queries
    chunk: int | None = None  # in place of a window: a query sees only its own chunk's keys
