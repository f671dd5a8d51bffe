"""Launches the router."""

import torch
from torch import Tensor

from infercts.kernels.arguments import ceil_div, power_of_two_above, require_runnable
from infercts.kernels.device import active_target
from infercts.kernels.hopper import launch_options
from infercts.kernels.moe.route_kernel import choose
from infercts.kernels.moe.validate import check_routing
from infercts.protocol.moe import SCORES, Routing

_LEAST_PLACES = 128  # small sizes share a build
_PLACES_OF_A_WARP = 512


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
    # A token that has a warp to itself needs no barrier. The interpreter pays for each program.
    together = 1 if active_target() else 4
    choose[(ceil_div(tokens, together),)](
        logits, *logits.stride(), *bias_arguments, *bytes_of_padding,
        ids, *ids.stride(), weights, *weights.stride(),
        tokens, int(groups), int(experts // groups), int(routing.kept_groups), chosen,
        SCORES.index(routing.score), int(bool(routing.renormalize)), float(routing.scale),
        TOKENS=together, GROUPS=wide_groups, MEMBERS=wide_members,
        num_warps=min(ceil_div(wide_groups * wide_members, _PLACES_OF_A_WARP), 8),
        **launch_options(),
    )  # fmt: skip
