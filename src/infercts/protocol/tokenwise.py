"""The steps that treat each token on its own. docs/tokenwise.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from infercts.protocol.contract import Contract, Family
from infercts.protocol.moe import Glu

if TYPE_CHECKING:
    from torch import Tensor

FAMILY = Family(
    description="per-token steps",
    has_common_names=True,
    operations={
        "kv_store": Contract(
            features=("fp8-cache", "diffkv", "separate-caches"), sizes=("tokens", "heads")
        ),
        "latent_store": Contract(
            features=("fp8-cache",), sizes=("tokens", "width"), formats=("plain", "v32", "v4")
        ),
        "rope": Contract(
            features=("halves", "interleaved", "offset", "inverse", "no-keys", "fp32-table"),
            sizes=("tokens", "heads", "kv_heads", "columns"),
            roundings=("16-bit-products",),
        ),
        "add_rms_norm": Contract(
            features=("residual", "per-head", "weight-offset", "fp32-weight", "in-place"),
            opt_in=("layer-norm",),
            sizes=("tokens", "heads", "width"),
        ),
        "gated_norm": Contract(
            features=("silu", "sigmoid", "gate-first", "fp32-weight"),
            sizes=("tokens", "heads", "width"),
        ),
        "gated_activation": Contract(
            features=("silu", "clamped-glu", "gpt-oss-glu", "gelu", "gelu-tanh", "interleaved"),
            sizes=("tokens", "width"),
            roundings=("16-bit-products", "fast-tanh"),
        ),
        "gated_add": Contract(
            features=("element-gate", "row-gate", "no-gate", "addend"), sizes=("tokens", "width")
        ),
        "top_k_top_p": Contract(features=("top-k", "top-p", "ties"), sizes=("tokens", "width")),
    },
)


@dataclass(frozen=True)
class Rotation:
    """Which columns of a head turn. The table's width says how many."""

    interleaved: bool  # whether a pair is two adjacent columns, or one from each half
    offset: int = 0
    inverse: bool = False


@dataclass(frozen=True)
class Norm:
    eps: float
    weight_offset: float = 0.0  # added to the weight in fp32
    # The opt-in feature `layer-norm`.
    centered: bool = False  # whether the mean is subtracted first
    bias: Tensor | None = None  # [D], in the weight's type


@dataclass(frozen=True)
class Gating:
    """The function of a norm's gate, and whether it multiplies the input or the result."""

    function: Literal["silu", "sigmoid"] = "silu"
    gate_first: bool = False


@dataclass(frozen=True)
class Activation:
    """The function of a feed-forward layer's gate. Only SiLU takes a `glu` but the default."""

    function: Literal["silu", "gelu", "gelu-tanh"] = "silu"
    glu: Glu = Glu()  # noqa: RUF009 (it is frozen)
    interleaved: bool = False  # whether gate and up are the even and odd columns, or the halves
