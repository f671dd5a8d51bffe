"""The nodes of a feed-forward block: dense, or routed experts with shared ones beside them."""

from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import Step

_MOST_FUSED_EXPERTS = 15
# These leave it to the header whether the chosen experts' weights are normalised.
_OPTIONAL_NORM = ("deepseek2", "glm4moe", "nemotron_h_moe")


def has_feed_forward(step: Step) -> bool:
    return "ffn_up" in step.weights or "ffn_down_exps" in step.weights


def feed_forward(step: Step, x: Tensor) -> Tensor:
    if "ffn_down_exps" not in step.weights:
        return _dense(step, x, "")
    routed = _routed(step, x)
    suffix = next((end for end in ("_shexp", "") if f"ffn_up{end}" in step.weights), None)
    if suffix is None:
        return routed
    shared = _dense(step, x, suffix)
    if "ffn_gate_inp_shexp" in step.weights:
        shared = step.elementwise(shared, step.elementwise(step.linear("ffn_gate_inp_shexp", x)))
    return step.elementwise(routed, shared)


def _dense(step: Step, x: Tensor, suffix: str) -> Tensor:
    gate = [step.linear(f"ffn_gate{suffix}", x)] if f"ffn_gate{suffix}" in step.weights else []
    up = step.linear(f"ffn_up{suffix}", x)
    inner = step.floats(step.weight(f"ffn_down{suffix}").shape[0])
    return step.linear(f"ffn_down{suffix}", _activated(step, inner, *gate, up))


def _activated(step: Step, size: int, *parts: Tensor) -> Tensor:
    is_gated = len(parts) > 1 or parts[0].size != size
    return step.op(size, *parts) if is_gated else step.elementwise(*parts)


def _routed(step: Step, x: Tensor) -> Tensor:
    used = step.shape.required("expert_used_count")
    chosen, shares = _router(step, x, used)
    x = x.view()

    def experts(name: str, inputs: Tensor) -> Tensor:
        size = step.floats(used * step.width(name))
        y = step.weighted(size, step.weight(name), step.tokens, inputs, chosen)
        return step.scaled(y, step.weights.get(f"{name}.bias"), used * step.tokens, chosen)

    names = [f"ffn_{part}_exps" for part in ("gate", "up", "gate_up")]
    parts = [experts(name, x) for name in names if name in step.weights] or [x]
    inner = step.floats(used * step.weight("ffn_down_exps").shape[0])
    weighted = step.elementwise(experts("ffn_down_exps", _activated(step, inner, *parts)), shares)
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
