"""The gated delta rule and the convolution before it. docs/delta.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from infercts.protocol.contract import Contract, Family

if TYPE_CHECKING:
    from torch import Tensor

FAMILY = Family(
    description="gated delta rule",
    has_common_names=True,
    operations={
        "delta_rule": Contract(
            features=("decode", "verify", "prefill", "16-bit-state"),
            sizes=("heads", "key_heads", "group", "slots"),
        ),
        "causal_conv": Contract(
            features=("decode", "verify", "prefill", "bias", "silu", "channels-last"),
            sizes=("channels", "taps"),
            roundings=("16-bit-products",),
        ),
    },
    hooks=("plan_delta",),
)


@dataclass(frozen=True)
class SlotBatch:
    """S requests, whose states lie in slots of a pool. Slot 0 marks padding.

    A step with `has_state` prefills, one with `accepted` verifies, and any other decodes.
    """

    query_start_loc: Tensor  # int32 [S + 1]
    slots: Tensor  # int32 [S, n]; only a verify step of the delta rule reads past column 0
    has_state: Tensor | None = None  # bool [S]; without one, a request starts from zeros
    accepted: Tensor | None = None  # int32 [S], from 1: the tokens kept of the step before
    max_query_len: int = 1  # no request has more tokens


@dataclass(frozen=True)
class Gates:
    """A layer's parameters: a token decays the state by exp(-exp(a_log) softplus(a + dt_bias))."""

    a_log: Tensor  # fp32 [Hv]
    dt_bias: Tensor  # fp32 [Hv]
    scale: float  # of the output
