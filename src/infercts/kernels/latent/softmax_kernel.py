# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The running softmax of one block of rows. Scores and their maxima are in units of log2."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
VALUE_SIZE = tl.constexpr(512)


@triton.jit
def weigh(score, maximum):
    """A tile's weights, what the earlier sums must be multiplied by, and the new maximum."""
    raised = tl.maximum(maximum, tl.max(score, 1))
    shift = tl.where(raised > float("-inf"), raised, 0.0)  # -inf - -inf would be NaN
    return tl.exp2(score - shift[:, None]), tl.exp2(maximum - shift), raised


@triton.jit
def conclude(maximum, exp_sum, token, head, mask, extras):
    """Writes the log-sum-exp, and returns what the weighted values must be multiplied by."""
    lse, stride_lse_token, stride_lse_head, has_lse, sinks, stride_sinks, has_sinks = extras
    logarithm = (maximum + tl.log2(exp_sum)) * (1 / LOG2_E)
    tl.store(
        lse + token * stride_lse_token + head * stride_lse_head, logarithm, mask & (has_lse != 0)
    )
    sink = tl.load(sinks + head * stride_sinks, mask=mask & (has_sinks != 0), other=float("-inf"))
    # The sink's weight overflows only where it takes everything, and 0 is then right.
    return tl.where(exp_sum == 0, 0.0, 1 / (exp_sum + tl.exp2(sink * LOG2_E - maximum)))


@triton.jit
def finish(
    sums, descale, token, head, mask, is_whole, part_row,
    out, out_strides, extras, partial, statistics, STORE: tl.constexpr, EDGES: tl.constexpr,
):  # fmt: skip
    """Writes the rows' results if they have seen all their keys, and else a part for the merge."""
    maximum, exp_sum, totals = sums
    if is_whole:
        factor = conclude(maximum, exp_sum, token, head, mask, extras) * descale
        rows = out + token * out_strides[0] + head * out_strides[1]
        STORE(rows, out_strides[2], mask, totals, factor, EDGES)
    else:
        tl.store(statistics + 2 * part_row, maximum, mask=mask)
        tl.store(statistics + 2 * part_row + 1, exp_sum, mask=mask)
        factor = tl.where(mask, descale, 0.0)
        STORE(partial + part_row * VALUE_SIZE, 1, mask, totals, factor, EDGES)
