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
            sizes=("heads", "kv_heads", "group", "requests", "query_len", "seq_len"),
            roundings=("16-bit-partials",),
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
