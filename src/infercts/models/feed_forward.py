"""The parts of a feed-forward layer, dense or a mixture of experts."""

from collections.abc import Iterator
from typing import Any, Literal

from infercts.models import needs
from infercts.models.block import Block, columns_in_a_block
from infercts.models.fields import shown
from infercts.models.shapes import Activation, Experts, Formats, Gate, Linear, Part, Router
from infercts.protocol import moe

EXPERT_COUNT = "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"
_CHOSEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
)
_WIDTH = "moe_intermediate_size", "expert_intermediate_size", "intermediate_size"
_FUNCTIONS: dict[str, Literal["silu", "gelu-tanh", "gelu"]] = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "swigluoai": "silu",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_new": "gelu-tanh",
    "gelu": "gelu",
}
_SCORES: dict[str, Literal["softmax", "sigmoid", "sqrt-softplus"]] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt-softplus",
}


def _function(block: Block) -> str:
    return block.fields.text("hidden_activation", "mlp_hidden_act", "hidden_act")


def _glu(block: Block) -> dict[str, Any]:
    fields, is_clamped = block.fields, _function(block) == "swigluoai"
    return {
        "alpha": fields.factor("swiglu_alpha") or (1.702 if is_clamped else 1.0),
        "beta": fields.factor("swiglu_beta") or float(is_clamped),
        "limit": fields.factor("swiglu_limit") or (7.0 if is_clamped else None),
    }


def dense(block: Block) -> Iterator[Part]:
    names = "dense_intermediate_size", "intermediate_size_mlp", "intermediate_size"
    if width := block.fields.size(*names):
        yield from _mlp(block, width, block.architecture.mlp)
    else:
        block.untested.append(needs.missing("feed-forward layers", names[-1]))


def _mlp(block: Block, width: int, module: str, role: str = "") -> Iterator[Part]:
    # Engines give each card all of a layer that cannot be shared out in whole blocks.
    if width % (block.tp * columns_in_a_block(block.formats(f"{module}.down_proj"))) == 0:
        width //= block.tp
    function, bias = _function(block), block.fields.flag("mlp_bias", "use_bias")
    is_gated = block.architecture.gated and function in _FUNCTIONS
    modules = {f"{module}.{name}_proj": width for name in ["gate"] * is_gated + ["up"]}
    yield from block.linear(f"{role}up", block.hidden, modules, bias)
    if is_gated:
        name = f"{role}activation"
        yield Activation(name=name, width=width, function=_FUNCTIONS[function], **_glu(block))
    else:
        block.untested.append(f"its activation function {shown(function)}")
    yield from block.linear(f"{role}down", width, {f"{module}.down_proj": block.hidden}, bias)


def mixture(block: Block) -> Iterator[Part]:
    fields, architecture = block.fields, block.architecture
    if absent := [names[0] for names in (_CHOSEN, _WIDTH) if not fields.size(*names)]:
        block.untested.append(needs.missing("experts and their routing", absent[0]))
        return
    router, width = _router(block), fields.size(*_WIDTH)
    yield Linear(
        name="router",
        n=router.experts,
        k=block.hidden,
        bias=architecture.expert_bias,
        fp32_out=router.fp32_logits,
    )
    yield router
    if inner := fields.size("moe_latent_size"):
        yield from block.linear("narrow", block.hidden, {"mixer.fc1_latent_proj": inner})
    yield from _experts(block, router, inner or block.hidden, width)
    if inner:
        yield from block.linear("widen", inner, {"mixer.fc2_latent_proj": block.hidden})

    count = fields.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    shared = fields.size(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    )
    module, shared = architecture.shared, shared or count * width
    if architecture.mlp_beside_experts:
        module, shared = architecture.mlp, fields.required("intermediate_size")
        block.untested.append("the learned scales of its router and of each expert")
    if shared:
        yield from _mlp(block, shared, module, "shared-")
        if architecture.shared_gate:
            yield Linear(name="shared-gate", n=1, k=block.hidden)
        gates = int(architecture.shared_gate)
        yield Gate(name="shared-sum", width=block.hidden, gate_width=gates, adds=True)


def _router(block: Block) -> Router:
    fields = block.fields
    experts, chosen = fields.required(*EXPERT_COUNT), fields.required(*_CHOSEN)
    score, method = fields.text("scoring_func", "score_function"), fields.text("topk_method")
    if score and score not in _SCORES:
        block.untested.append(needs.unknown_value("scoring_func", score))
    if method not in ("", "greedy", "group_limited_greedy", "noaux_tc"):
        block.untested.append(needs.unknown_value("topk_method", method))
    groups, kept = fields.size("n_group") or 1, fields.size("topk_group")
    if method == "greedy" or kept in (0, groups):
        groups = kept = 1
    if experts % groups or kept > groups or chosen > experts // groups * kept:
        raise ValueError(f"it cannot choose {chosen} of {experts} experts in {groups} group(s)")
    bias = fields.flag("use_routing_bias")
    return Router(
        experts=experts,
        chosen=chosen,
        score=_SCORES.get(score, "softmax"),
        bias=method == "noaux_tc" if method else bias,
        renormalize=fields.flag("norm_topk_prob"),
        scale=fields.factor("routed_scaling_factor") or 1.0,
        groups=groups,
        kept_groups=kept,
        fp32_logits=fields.text("moe_router_dtype") == "float32" or block.architecture.fp32_logits,
    )


def _experts(block: Block, router: Router, hidden: int, width: int) -> Iterator[Experts]:
    function = _function(block)
    formats = block.formats(f"{block.architecture.experts}.0.down_proj", hidden)
    if not block.architecture.gated or function not in _FUNCTIONS:
        block.untested.append(f"its experts, whose activation function is {shown(function)}")
        return
    if _FUNCTIONS[function] != "silu":
        block.untested.append("the GELU in its experts; they are tested with SiLU")
    if formats.weights and formats.weights not in moe.FAMILY.operations["experts"].formats:
        block.untested.append(needs.weights_in(f"{formats.weights} in its experts"))
        formats = Formats()
    # Engines pad a card's share of an expert to whole fp4 blocks. Where that does not serve, each
    # card holds some of the experts, whole.
    unit, local = columns_in_a_block(formats), router.experts
    if width % (block.tp * unit) == 0 or formats.weights in ("mxfp4", "nvfp4"):
        width = -(-width // (block.tp * unit)) * unit
    else:
        local, width = -(-local // block.tp), -(-width // unit) * unit
    yield Experts(
        experts=router.experts,
        local=local,
        chosen=router.chosen,
        hidden=hidden,
        width=width,
        formats=formats,
        bias=block.architecture.expert_bias,
        **_glu(block),
    )
