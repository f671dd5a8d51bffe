# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The running softmax, in units of log2."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tanh(x):
    growth = tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0))  # it is 1 long before that overflows
    return (growth - 1) / (growth + 1)


@triton.jit
def weigh(score, maximum, exp_sum, scoring, offs_key, first_seen, last_seen, is_inner):
    """From a tile's q · k: its weights, what earlier ones shrink by, and the new statistics.

    Each row sees the keys from `first_seen` to `last_seen`. In an inner tile all rows see all keys.
    """
    scale, softcap = scoring
    factor = scale * LOG2_E
    if softcap is not None:
        score = _tanh(score * (scale / softcap))
        factor = softcap * LOG2_E
    # An inner tile is scaled in the instruction that subtracts the maximum.
    if not (is_inner and factor > 0):
        key = offs_key[None, :]
        visible = (key >= first_seen[:, None]) & (key <= last_seen[:, None])
        score = tl.where(visible, score * factor, float("-inf"))
        factor = 1.0
    raised = tl.maximum(maximum, tl.max(score, 1) * factor)
    shift = tl.where(raised > float("-inf"), raised, 0.0)  # -inf - -inf would be NaN
    weight = tl.exp2(score * factor - shift[:, None])
    decay = tl.exp2(maximum - shift)
    return weight, decay, raised, exp_sum * decay + tl.sum(weight, 1)


@triton.jit
def load_sink(sinks, stride, has_sinks, head):
    return tl.load(sinks + head * stride, mask=has_sinks != 0, other=float("-inf"))


@triton.jit
def normalise(total, maximum, exp_sum, sink):
    """total / (exp_sum + the sink's weight), and 0 for a row that saw no key."""
    # The weight overflows only where the sink takes everything, and 0 is then right.
    exp_sum += tl.exp2(sink * LOG2_E - maximum)
    return total * tl.where(exp_sum > 0, 1 / exp_sum, 0.0)
