"""The nodes of a feed-forward block: dense, or routed experts with shared ones beside them."""

from collections.abc import Callable

from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import Step

_MOST_FUSED_EXPERTS = 15
# These leave it to the header whether the chosen experts' weights are normalised.
_OPTIONAL_NORM = ("deepseek2", "glm4moe", "nemotron_h_moe", "llama4")


def has_feed_forward(step: Step) -> bool:
    return "ffn_up" in step.weights or "ffn_down_exps" in step.weights


def feed_forward(step: Step, x: Tensor) -> Tensor:
    if "ffn_down_exps" not in step.weights:
        return _dense(step, x, "")
    routed = _routed(step, x, lambda: x)
    suffix = next((end for end in ("_shexp", "") if f"ffn_up{end}" in step.weights), None)
    if suffix is None:
        return routed
    shared = _dense(step, x, suffix)
    if "ffn_gate_inp_shexp" in step.weights:
        shared = step.elementwise(shared, step.elementwise(step.linear("ffn_gate_inp_shexp", x)))
    return step.elementwise(routed, shared)


def experts_beside_dense(step: Step, x: Tensor) -> Tensor:
    """Gemma 4's, whose router, experts and dense part each norm the residual for themselves."""
    routing = step.scaled(step.bare_norm(x), step.weights.get("ffn_gate_inp.scale"), step.tokens)
    routed = _routed(step, routing, lambda: step.norm("pre_ffw_norm_2", x))
    dense = step.norm("post_ffw_norm_1", _dense(step, step.norm("ffn_norm", x), ""))
    return step.elementwise(dense, step.norm("post_ffw_norm_2", routed))


def _dense(step: Step, x: Tensor, suffix: str) -> Tensor:
    gate = [step.linear(f"ffn_gate{suffix}", x)] if f"ffn_gate{suffix}" in step.weights else []
    up = step.linear(f"ffn_up{suffix}", x)
    inner = step.floats(step.weight(f"ffn_down{suffix}").shape[0])
    return step.linear(f"ffn_down{suffix}", _activated(step, inner, *gate, up))


def _activated(step: Step, size: int, *parts: Tensor) -> Tensor:
    is_gated = len(parts) > 1 or parts[0].size != size
    return step.op(size, *parts) if is_gated else step.elementwise(*parts)


def _routed(step: Step, routing: Tensor, make_input: Callable[[], Tensor]) -> Tensor:
    used = step.shape.required("expert_used_count")
    chosen, shares = _router(step, routing, used)
    x = make_input().view()
    if weighs_input := step.shape.architecture == "llama4":
        x = step.elementwise(step.op(used * x.size, x), shares)

    def experts(name: str, inputs: Tensor) -> Tensor:
        size = step.floats(used * step.width(name))
        y = step.weighted(size, step.weight(name), step.tokens, inputs, chosen)
        return step.scaled(y, step.weights.get(f"{name}.bias"), used * step.tokens, chosen)

    names = [f"ffn_{part}_exps" for part in ("gate", "up", "gate_up")]
    parts = [experts(name, x) for name in names if name in step.weights] or [x]
    inner = step.floats(used * step.weight("ffn_down_exps").shape[0])
    weighted = experts("ffn_down_exps", _activated(step, inner, *parts))
    weighted = weighted if weighs_input else step.elementwise(weighted, shares)
    total = step.op(weighted.size // used, weighted.view())
    if 1 < used <= _MOST_FUSED_EXPERTS:
        total.fuses = [weighted]
    step.settle()
    return total


def _router(step: Step, x: Tensor, used: int) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their shares."""
    logits = step.linear("ffn_gate_inp", x)
    count, first = step.width("ffn_gate_inp"), len(step.nodes)
    late_softmax = step.shape.architecture == "gpt-oss"
    probabilities = logits if late_softmax else step.elementwise(logits)
    ranked = probabilities
    if bias := step.weights.get("exp_probs_b.bias"):
        ranked = step.scaled(probabilities, bias, step.tokens)
    if table := step.weights.get("ffn_gate_tid2eid"):  # the token alone picks its experts
        tokens = step.shared_input("tokens", step.floats(1))
        chosen = step.weighted(step.floats(used), table, 0, tokens)
    else:
        chosen = step.op(logits.size, ranked).view()
    shares = step.op(step.floats(used), probabilities.view(), chosen)
    if late_softmax:
        return chosen, step.elementwise(shares.view()).view()
    if step.shape.flag("expert_weights_norm", step.shape.architecture not in _OPTIONAL_NORM):
        total = step.elementwise(step.op(step.floats(1), shares.view()))
        shares = step.elementwise(shares.view(), total)
    if step.shape.expert_scale:
        shares = step.elementwise(shares.view())
    has_kernel = count in (288, 576) or (count <= 512 and count.bit_count() == 1)
    if has_kernel and step.shape.count("expert_group_count") <= 1:
        shares.fuses = step.nodes[first:]
    return chosen, shares.view()
