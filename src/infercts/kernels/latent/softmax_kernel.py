# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""The running softmax of one block of rows, which dense and sparse attention share.

Its state is each row's largest score, in units of log2; the weights summed over tiles, but not yet
over a tile's keys; and the weighted values, in the pieces of a key.
"""

import triton
import triton.language as tl

from infercts.kernels.latent.keys_kernel import opaque

LOG2_E = tl.constexpr(1.4426950408889634)
VALUE_SIZE = tl.constexpr(512)


@triton.jit
def begin(ROWS: tl.constexpr, KEYS: tl.constexpr, EDGES: tl.constexpr):
    totals = ()
    for i in tl.static_range(len(EDGES) - 1):
        if EDGES[i] < VALUE_SIZE:
            totals += (tl.full([ROWS, EDGES[i + 1] - EDGES[i]], 0, tl.float32),)
    weights = tl.full([ROWS, KEYS], 0, tl.float32)
    return tl.full([ROWS], float("-inf"), tl.float32), weights, totals


@triton.jit
def scores(queries, keys, scale):
    """Each piece's product is scaled before it is added, so that none feeds the next."""
    score = tl.dot(queries[0], tl.trans(keys[0])) * scale
    for i in tl.static_range(1, len(keys)):
        score += tl.dot(queries[i], tl.trans(keys[i])) * scale
    return opaque(score)


@triton.jit
def advance(maximum, weights, totals, score, keys):
    raised = tl.maximum(maximum, tl.max(score, 1))
    shift = tl.where(raised > float("-inf"), raised, 0.0)  # -inf - -inf would be NaN
    weight = tl.exp2(score - shift[:, None])
    decay = tl.exp2(maximum - shift)
    rounded = weight.to(keys[0].dtype)
    sums = ()
    # Last piece first: if v4's rotary product ends the loop, ptxas serialises all the others.
    for i in tl.static_range(len(totals) - 1, -1, -1):
        sums = (tl.dot(rounded, keys[i], totals[i] * decay[:, None]),) + sums
    return raised, weights * decay[:, None] + weight, sums


@triton.jit
def _store(rows, stride, mask, totals, factor, EDGES: tl.constexpr):
    for i in tl.static_range(len(totals)):
        total = totals[i] * factor[:, None]
        offs = tl.arange(EDGES[i], EDGES[i + 1]).to(tl.int64) * stride
        tl.store(rows[:, None] + offs[None, :], total.to(rows.dtype.element_ty), mask=mask[:, None])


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
    maximum, weights, totals, descale, token, head, mask, is_whole, part_row,
    out, out_strides, extras, partial, statistics, EDGES: tl.constexpr,
):  # fmt: skip
    """Writes the rows' results if they have seen all their keys, and else a part for the merge."""
    exp_sum = tl.sum(weights, 1)
    if is_whole:
        factor = conclude(maximum, exp_sum, token, head, mask, extras) * descale
        rows = out + token * out_strides[0] + head * out_strides[1]
        _store(rows, out_strides[2], mask, totals, factor, EDGES)
    else:
        tl.store(statistics + 2 * part_row, maximum, mask=mask)
        tl.store(statistics + 2 * part_row + 1, exp_sum, mask=mask)
        factor = tl.full(maximum.shape, 1, tl.float32) * descale
        _store(partial + part_row * VALUE_SIZE, 1, mask, totals, factor, EDGES)
