"""Dense and sparse attention over keys that all heads share. docs/latent.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

KeyFormat: TypeAlias = Literal["plain", "v32", "v4"]

VALUE_SIZE = 512  # a key's first columns are its value
ROTARY_SIZE = 64  # its last columns, which the packed formats keep in bf16


@dataclass(frozen=True)
class Packing:
    """A format whose cache is uint8 [pages, entries, `key_bytes`], with each page contiguous."""

    key_size: int
    key_bytes: int
    group: int  # e4m3fn columns to a scale

    @property
    def quantized(self) -> int:
        return self.key_size - ROTARY_SIZE


PACKINGS = {
    # Each key is 512 e4m3fn, 4 fp32 scales and 64 bf16.
    "v32": Packing(key_size=576, key_bytes=656, group=128),
    # A page has each key's 448 e4m3fn and 64 bf16, and then each key's 7 e8m0 and a pad byte.
    "v4": Packing(key_size=512, key_bytes=584, group=64),
}

_ROUNDINGS = ("fp8-queries", "fp8-weights", "16-bit-partials")

FAMILY = Family(
    description="latent and sparse attention",
    has_common_names=True,
    operations={
        "latent_attention": Contract(
            features=("multi-query", "prefill", "fp8-cache", "lse"),
            opt_in=("window", "softcap", "sinks"),
            sizes=("heads", "requests", "query_len", "seq_len"),
            roundings=_ROUNDINGS,
        ),
        "sparse_attention": Contract(
            features=("fp8-cache", "any-scales", "two-sources", "holes", "sinks", "lse"),
            sizes=("heads", "key_size", "tokens", "k", "second_k", "second_page_size"),
            formats=("plain", *PACKINGS),
            roundings=_ROUNDINGS,
        ),
        "merge_attention": Contract(features=("lse", "in-place", "empty-parts"), sizes=("heads",)),
    },
    hooks=("plan_latent", "plan_sparse"),
)


@dataclass(frozen=True)
class Keys:
    """One source of keys for sparse attention, and those of them that each of T rows sees."""

    cache: Tensor  # [pages, entries, Dk] if plain; see `Packing` for the others
    format: KeyFormat
    slots: Tensor  # int32 [T, k]: page * entries + entry, or -1 for none
    lengths: Tensor  # int32 [T]: later slots of the row are ignored
