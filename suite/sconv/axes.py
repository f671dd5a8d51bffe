"""The properties on which these two operations change their path, and how they are crossed."""

from itertools import cycle, islice

from suite.common.axes import DROPPED_ROWS, PAGED, REUSE, Crossing, classes, listed, setting, values
from suite.common.batch_axes import batch_axes
from suite.common.drawing import DTYPES


def _taps(count):
    """A page holds at least the taps."""
    return lambda case: case.but(
        taps=count, page_size=case.page_size and max(case.page_size, count)
    )


def _cost(case):
    tokens, page = sum(new for new, _ in case.requests), case.page_size
    slots = tokens + 2 * page * max(8, len(case.requests))
    table = len(case.requests) * max(end for _, end in case.requests) / page
    state = slots * case.heads * (case.width + sum(case.others))
    return (state + tokens * case.heads * case.width * (4 + case.taps) + table) / 5e6


AXES = {
    "step": values(
        "requests",
        decode=((1, 40), (1, 2), (1, 8)),
        uniform_verify=((3, 20), (3, 6), (3, 3)),
        verify=((3, 20), (2, 3), (1, 7)),
        prefill=((37, 37), (18, 51)),
        mixed=((1, 9), (2, 3), (11, 11), (6, 23)),
    ),
    **batch_axes(
        verify=(2, 3, 5, 8),
        prefill=(9, 64, 131, 1030),
        contexts=(0, 2, 50, 1100, 66_000),
        counts=(1, 4, 19, 70, 300),
    ),
    "heads": values("heads", 1, 2, 5, 8, 32),
    "width": listed("head_sizes", "width", 7, 32, 100, 128, 512),
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "page size": listed("page_sizes", "page_size", 8, 9, 16, 64, as_the_taps=1),
    "taps": classes(_taps, 1, 2, 3, 4, 5, 8),
    "other streams": values(
        "others", none=(0, 0), behind=(0, 96), before=(96, 0), unaligned=(3, 5)
    ),
    "activation": values("silu", linear=False, silu=True),
    "residual": values("residual", bare=False, residual=True),
    **PAGED,
    "padding": DROPPED_ROWS,
}
CROSSING = Crossing(
    rows=180,
    main=("step", "requests", "taps", "dtype", "activation", "residual"),
    cost=_cost,
    builds=60,
    built=(
        "heads",
        "width",
        "dtype",
        "page size",
        "taps",
        "other streams",
        "activation",
        "residual",
        "strides",
    ),
)


def _lengths(change):
    return lambda case: case.but(lengths=tuple(change(list(case.lengths))))


def _count(count):
    return _lengths(lambda lengths: islice(cycle(lengths), count))


def _longest(tokens):
    def lengthen(lengths):
        lengths[len(lengths) // 2] = max(tokens, lengths[len(lengths) // 2])
        return lengths

    return _lengths(lengthen)


def _idle(is_idle):
    """The longest request stays."""

    def emptied(lengths):
        count, kept = len(lengths), len(lengths) // 2
        return [new * (n == kept or not is_idle(n, count)) for n, new in enumerate(lengths)]

    return _lengths(emptied)


def _remainder(over):
    def fill(lengths):
        lengths[len(lengths) // 2] += (over - sum(lengths)) % 256
        return lengths

    return _lengths(fill)


METADATA_AXES = {
    "step": values(
        "lengths", decode=(1, 1, 1), verify=(4, 4), mixed=(1, 1, 33, 2, 1), prefill=(17, 130)
    ),
    "requests": classes(_count, 1, 2, 7, 32, 65, 256, 300, 1100, 4096),
    "longest request": classes(_longest, 1, 300, 2100, 70_000),
    "idle requests": classes(
        _idle,
        none=lambda n, count: False,
        first=lambda n, count: n == 0,
        last=lambda n, count: n == count - 1,
        scattered=lambda n, count: n % 3 == 1,
        a_long_run=lambda n, count: count < 5 * n < 4 * count,
    ),
    "remainder": {"ragged": setting()} | classes(_remainder, whole=0, one_over=1, one_short=-1),
    "padding": values("padding", 0, 1, 130, 1100),
    "buffers": REUSE,
}
METADATA_CROSSING = Crossing(
    rows=190,
    main=("step", "requests", "idle requests", "padding"),
    cost=lambda case: sum(case.lengths) / 5e5,
)
