"""Routing and the experts of a mixture. docs/moe.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

    from infercts.protocol.matmul import Quantized

SCORES = ("softmax", "sigmoid", "sqrt-softplus")

FAMILY = Family(
    description="mixture of experts",
    has_common_names=True,
    operations={
        "route": Contract(
            features=(*SCORES, "bias", "groups", "unbiased-groups", "padding-rows"),
            sizes=("tokens", "experts", "chosen", "groups"),
        ),
        "experts": Contract(
            features=(
                "swiglu",
                "clamped-glu",
                "gpt-oss-glu",
                "any-glu",
                "bias",
                "expert-map",
                "scattered-map",
                "dropped-choices",
                "any-scales",
            ),
            sizes=("tokens", "experts", "chosen", "hidden", "width"),
            formats=("16-bit", "fp8-block", "fp8-row", "fp8-tensor", "mxfp4", "nvfp4"),
            roundings=("quantized-activations", "fp4-activations", "16-bit-weights"),
        ),
    },
    hooks=("plan_experts", "pack_experts"),
)


@dataclass(frozen=True)
class Routing:
    """How a token's logits choose its experts, and weigh them."""

    score: Literal["softmax", "sigmoid", "sqrt-softplus"]
    renormalize: bool
    scale: float = 1.0
    groups: int = 1  # of consecutive experts
    kept_groups: int = 1
    padding: Tensor | None = None  # bool [T]; such a row gets ids of -1 and weights of 0


@dataclass(frozen=True)
class Glu:
    """gate * sigmoid(alpha * gate) * (up + beta). The default is SwiGLU.

    With a limit, the gate is first cut off above it, and up is clamped to it on both sides.
    """

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


@dataclass(frozen=True)
class Experts:
    """The E experts of one layer that this card holds. None means unused."""

    gate_up: Tensor | Quantized  # [E, 2I, H], the gate's rows first
    down: Tensor | Quantized  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I], in the type of x
    down_bias: Tensor | None = None  # [E, H]
    glu: Glu = Glu()
    expert_map: Tensor | None = None  # int32 [all experts]: each one's number here, or -1
    input_scales: Tensor | None = None  # fp32 [2]: static scales for quantising x and h
