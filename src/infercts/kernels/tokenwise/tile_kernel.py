# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""How these kernels cut [tokens, heads, width] into tiles, with no size known at compile time."""

import triton
import triton.language as tl


@triton.jit
def locate(program, tokens, heads, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each row of a tile is the next run of COLUMNS columns.

    Gives the token and head of each row, and the column of each element and whether it exists.
    """
    runs = tl.cdiv(width, COLUMNS)
    run = program * ROWS + tl.arange(0, ROWS)
    column = (run % runs * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]
    token, head = run // runs // heads, run // runs % heads
    mask = (token < tokens)[:, None] & (column < width)
    return token.to(tl.int64), head.to(tl.int64), column.to(tl.int64), mask


@triton.jit
def at(x, strides, token, head, column):
    return (x + token * strides[0] + head * strides[1])[:, None] + column * strides[2]
