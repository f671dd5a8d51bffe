"""vLLM's routers, chosen as its layers choose them."""

import torch
from torch import Tensor

from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.backends.peers.moe import CONTIGUOUS_ONLY
from infercts.protocol import Limit, Routing, Scope
from infercts.targets import Target

_ROUTER = "vllm.model_executor.layers.fused_moe.router."
_SOFTMAX, _SIGMOID = "vllm._custom_ops.topk_softmax", "vllm._custom_ops.topk_sigmoid"
_SOFTPLUS = "vllm._custom_ops.topk_hash_softplus_sqrt"
_GROUPED = _ROUTER + "grouped_topk_router.fused_grouped_topk"
_V4, _SUITS_V4 = _ROUTER + "dsv4_topk.dsv4_topk", _ROUTER + "dsv4_topk.can_use_dsv4_topk"
_SOFTPLUS_EXPERTS = (*(2**n for n in range(10)), 192, 320, 384, 448, 576)


def route(
    logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, routing: Routing
) -> None:
    if not len(logits):
        return
    chosen, scale, padding = ids.shape[1], routing.scale, routing.padding
    renormalize, own = routing.renormalize, None
    usual = weights, ids, torch.empty_like(ids), logits, renormalize
    if routing.groups > 1:
        groups = routing.groups, routing.kept_groups
        own = entry(_GROUPED)(
            logits, logits, chosen, renormalize, bias, *groups, routing.score, scale, padding
        )
    elif routing.score == "softmax":
        entry(_SOFTMAX)(*usual, bias, padding)
        if scale != 1:
            weights *= scale
    elif routing.score == "sigmoid":
        entry(_SIGMOID)(*usual, bias, scale, padding)
    elif entry(_SUITS_V4)(logits, bias, chosen, renormalize, ids.dtype):
        own = entry(_V4)(logits, bias, ids.dtype, scale, padding)
    else:
        entry(_SOFTPLUS)(*usual, scale, bias, is_padding=padding)
    if own:
        weights.copy_(own[0])
        ids.copy_(own[1])


def adapter(target: Target) -> Adapter:
    """For groups with no bias, and for any groups on ROCm, vLLM has no kernel of its own."""
    groups = "groups" if target.is_amd else "groups+sqrt-softplus"
    scope = Scope(
        sizes={
            "experts": Limit(one_of=_SOFTPLUS_EXPERTS, when="sqrt-softplus"),
            "chosen": Limit(most=32, when="groups"),
        },
        without=(*CONTIGUOUS_ONLY, "unbiased-groups", groups),
    )
    required = Requirement((_ROUTER + "dsv4_topk",), "vLLM 0.35.0 or later")
    return Adapter(route, (_SOFTMAX, _SIGMOID, _SOFTPLUS, _V4, _GROUPED), scope, requires=required)
