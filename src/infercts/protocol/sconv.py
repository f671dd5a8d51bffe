"""The short convolution and its metadata. docs/sconv.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

FAMILY = Family(
    description="short convolution",
    operations={
        "sconv_seq_metadata": Contract(sizes=("requests",)),
        "sconv": Contract(features=("silu", "residual"), sizes=("heads", "width", "taps")),
    },
)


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
