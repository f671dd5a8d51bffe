"""Launches the router."""

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, power_of_two_above, require_runnable
from infercts.kernels.hopper import launch_options
from infercts.kernels.moe.route_kernel import choose
from infercts.kernels.moe.validate import check_routing
from infercts.protocol.moe import SCORES, Routing

_TOKENS, _LEAST_PLACES, _LEAST_CHOICES = 4, 128, 32  # small sizes share a build


def route(
    logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, routing: Routing
) -> None:
    check_routing(logits, bias, ids, weights, routing)
    require_runnable(logits)
    (tokens, experts), chosen, padding = logits.shape, ids.shape[1], routing.padding
    if not tokens:
        return
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    wide_groups = 1 if groups == 1 else max(8, power_of_two_above(groups))
    wide_members = max(power_of_two_above(experts // groups), _LEAST_PLACES // wide_groups, 2)
    # An absent tensor is never read, and another of its type stands in.
    bias_arguments = (
        (logits.new_empty(0, dtype=torch.float32), 0, 0)
        if bias is None
        else (bias, *bias.stride(), 1)
    )
    bytes_of_padding = (
        (logits.new_empty(0, dtype=torch.bool), 0, 0)
        if padding is None
        else (padding, *padding.stride(), 1)
    )
    choose[(ceil_div(tokens, _TOKENS),)](
        logits, *logits.stride(), *bias_arguments, *bytes_of_padding,
        ids, *ids.stride(), weights, *weights.stride(),
        tokens, int(groups), int(experts // groups), int(routing.kept_groups), chosen,
        SCORES.index(routing.score), int(bool(routing.renormalize)), float(routing.scale),
        TOKENS=_TOKENS, GROUPS=wide_groups, MEMBERS=wide_members,
        CHOICES=max(_LEAST_CHOICES, power_of_two_above(chosen)), num_warps=_TOKENS,
        **launch_options(),
    )  # fmt: skip
