"""The nodes of recurrent layers: the gated delta net, Mamba-2, and a stand-in for the others."""

from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import INDEX, Step
from infercts.memory.units import FLOAT


def recurrent(step: Step, x: Tensor) -> Tensor:
    if step.weights.keys() >= {"attn_qkv", "attn_gate", "ssm_conv1d"} or "ssm_ba" in step.weights:
        return _delta_net(step, x)
    if step.weights.keys() >= {"ssm_in", "ssm_norm", "ssm_d"}:
        return _mamba2(step, x)
    return _other(step, x)


def _state(step: Step, elements: int) -> Tensor:
    return Tensor(
        FLOAT * elements * step.context.slots * step.context.snapshots, (), step.cache_device
    )


def _rows(step: Step) -> Tensor:
    size = INDEX * step.context.slots
    return step.shared_view("state rows", step.shared_input("state order", size), size)


def gathered(step: Step, elements: int) -> Tensor:
    """Each sequence's row of a state."""
    state = _state(step, elements)
    step.store(state)
    rows = step.op(FLOAT * elements * step.context.slots, state, _rows(step))
    step.store(state)
    return rows.view()


def with_history(step: Step, history: Tensor, x: Tensor, size: int) -> Tensor:
    """A convolution's input, whose end is the next history."""
    joined = step.op(history.size + size, history, x.view())
    for _ in range(step.context.snapshots):
        end = joined.view()
        if step.shape.streams > 1:
            end = step.op(history.size, end)
        step.store(_state(step, 0), end)
    return joined


def _convolved(step: Step, joined: Tensor, size: int) -> Tensor:
    x = step.weighted(size, step.weight("ssm_conv1d"), step.tokens, joined)
    return step.elementwise(step.scaled(x, step.weights.get("ssm_conv1d.bias"), step.tokens))


def _scan_size(step: Step) -> tuple[int, int]:
    """Bytes of a scan's outputs, and of the states that it writes after them."""
    return step.floats(step.shape.count("ssm.inner_size")), _state(step, step.shape.scan_state).size


def _delta_net(step: Step, x: Tensor) -> Tensor:
    shape, tokens = step.shape, step.tokens
    step.settle()
    history = gathered(step, shape.conv_state)
    if "ssm_in" in step.weights:  # early files of qwen3next have one projection, the gate's too
        fused, size = step.linear("ssm_in", x), step.floats(step.width("ssm_conv1d"))
        qkv = step.op(size, step.op(size, fused.view()))
    else:
        fused, qkv = None, step.linear("attn_qkv", x)
    joined = with_history(step, history, qkv, qkv.size)
    state = gathered(step, shape.scan_state)
    qkv = _convolved(step, joined, qkv.size)
    key_size = step.floats(shape.count("ssm.group_count") * shape.count("ssm.state_size"))
    outputs, states = _scan_size(step)

    def normed() -> Tensor:
        y = step.elementwise(qkv.view(), size=key_size)
        is_repeated = shape.architecture == "qwen3next" and key_size != outputs
        return step.op(outputs, y.view()).view() if is_repeated else y

    q, k = normed(), normed()
    alpha, beta_name = ("ssm_ba",) * 2 if "ssm_ba" in step.weights else ("ssm_alpha", "ssm_beta")
    decay = step.scaled(step.linear(alpha, x).view(), step.weights.get("ssm_dt.bias"), tokens)
    decay = step.scaled(step.elementwise(decay), step.weights.get("ssm_a"), tokens)
    beta = step.elementwise(step.linear(beta_name, x).view())
    scan = step.op(outputs + states, q, k, qkv.view(), decay.view(), beta, state)
    step.store(_state(step, 0), scan.view(states))
    y = step.norm("ssm_norm", scan.view(outputs), heads=shape.count("ssm.time_step_rank"))
    gate = step.op(outputs, fused.view()) if fused else step.linear("attn_gate", x)
    y = step.elementwise(y, step.elementwise(gate.view()))
    return step.linear("ssm_out", y.view(), rows=tokens // step.context.slots).view()


def _mamba2(step: Step, x: Tensor) -> Tensor:
    shape, tokens = step.shape, step.tokens
    with step.hoisted():
        history = gathered(step, shape.conv_state)
    projected = step.linear("ssm_in", x)
    channels = step.floats(step.width("ssm_conv1d"))
    joined = with_history(step, history, projected, channels)
    xbc = _convolved(step, joined, channels)
    heads = shape.count("ssm.time_step_rank")
    dt = step.op(step.floats(heads), projected.view())
    dt = step.scaled(dt, step.weights.get("ssm_dt.bias"), tokens)
    outputs, states = _scan_size(step)
    state, values = _state(step, shape.scan_state), xbc.view()
    inputs = state, values, dt, xbc.view(), xbc.view(), _rows(step)
    # The scan's output is one long row, so it is never worth offloading.
    scan = step.weighted(outputs + states, step.weight("ssm_a"), 1, *inputs)
    step.store(state, scan.view(states))
    gate = step.op(outputs, projected.view())
    skip = step.weighted(outputs, step.weight("ssm_d"), heads * tokens, values)
    y = step.op(outputs, gate, step.elementwise(scan.view(outputs), skip))
    return step.linear("ssm_out", step.norm("ssm_norm", y.view()).view())


def _other(step: Step, x: Tensor) -> Tensor:
    """All of the mixer's projections are taken to be live at once, with its states."""
    step.settle()
    states = gathered(step, step.shape.conv_state + step.shape.scan_state)
    parts = [
        step.linear(name, x)
        for name, weight in step.weights.items()
        if len(weight.shape) == 2 and not name.startswith("ffn_")
    ]
    widest = max((part.size for part in parts), default=x.size)
    mixed = step.op(states.size + widest, states, step.op(widest, *parts))
    step.store(_state(step, 0), mixed.view(states.size))
    return step.op(x.size, mixed, *parts)
