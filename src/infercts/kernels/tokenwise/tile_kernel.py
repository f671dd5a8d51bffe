# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""How these kernels cut [tokens, heads, width] into tiles, with no size known at compile time."""

import triton
import triton.language as tl


@triton.jit
def locate(program, heads, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each row of a tile is the next run of COLUMNS columns. Gives its token, head and columns."""
    runs = tl.cdiv(width, COLUMNS)
    run = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = run % runs * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = run // runs
    return (row // heads).to(tl.int64), (row % heads).to(tl.int64), column.to(tl.int64)


@triton.jit
def at(x, strides, token, head, column):
    return x + token * strides[0] + head * strides[1] + column * strides[2]
