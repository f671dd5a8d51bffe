# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Turns queries and keys in place, in one launch. A program writes only what it alone has read."""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel
from infercts.kernels.pieces_kernel import split_pairs
from infercts.kernels.tokenwise.tile_kernel import at, locate


@triton.jit
def _turn(
    program, x, strides, heads, positions, positions_stride, table, table_strides, tokens, pairs,
    sign, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, head, pair, mask = locate(program, tokens, heads, pairs, ROWS, COLUMNS)
    position = tl.load(positions + token * positions_stride, token < tokens, other=0)
    if INTERLEAVED:
        _, _, column, in_row = locate(program, tokens, heads, 2 * pairs, ROWS, 2 * COLUMNS)
        both = at(x, strides, token, head, column)
        a, b = split_pairs(tl.load(both, in_row).to(tl.float32))
    else:
        first, second = at(x, strides, token, head, pair), at(x, strides, token, head, pairs + pair)
        a, b = tl.load(first, mask).to(tl.float32), tl.load(second, mask).to(tl.float32)
    table += position[:, None] * table_strides[0]
    cos = tl.load(table + pair * table_strides[1], mask).to(tl.float32)
    sin = tl.load(table + (pairs + pair) * table_strides[1], mask).to(tl.float32) * sign
    a, b = (a * cos - b * sin).to(x.dtype.element_ty), (b * cos + a * sin).to(x.dtype.element_ty)
    if INTERLEAVED:
        tl.store(both, tl.join(a, b).reshape(ROWS, 2 * COLUMNS), in_row)
    else:
        tl.store(first, a, mask)
        tl.store(second, b, mask)


@triton.jit(do_not_specialize=["q_heads", "k_heads", "q_programs", "tokens"])
def rotate(
    q, q_strides, q_heads, k, k_strides, k_heads, q_programs,
    positions, positions_stride, table, table_strides, tokens, pairs, sign,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """q and k begin at the first column that turns. A tile's columns are pairs."""
    follow_previous_kernel(HOPPER)
    program = tl.program_id(0)
    if program < q_programs:
        _turn(
            program, q, q_strides, q_heads, positions, positions_stride,
            table, table_strides, tokens, pairs, sign, INTERLEAVED, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _turn(
            program - q_programs, k, k_strides, k_heads, positions, positions_stride,
            table, table_strides, tokens, pairs, sign, INTERLEAVED, ROWS, COLUMNS,
        )  # fmt: skip
