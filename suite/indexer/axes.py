"""The properties on which the indexer's kernels change their path, and how they are crossed."""

import math

from suite.common.axes import (
    DROPPED_ROWS,
    PADDING,
    PAGED,
    REUSE,
    STRIDES,
    Crossing,
    Listed,
    classes,
    listed,
    setting,
    values,
)
from suite.common.batch_axes import batch_axes, reaching
from suite.indexer.case import DENSE, TWO_LEVELS
from suite.indexer.pool import BLOCKS, LAYOUTS
from suite.indexer.quantize import DTYPES


def _tokens(case):
    return sum(new for new, _ in case.requests)


def _longest(case):
    return max(end for _, end in case.requests)


def _rows(count):
    return lambda case: case.but(shape=(count, case.shape[-1]))


def _inner(sizes):
    return lambda case: case.but(shape=(case.shape[0], *sizes, case.shape[-1]))


def _width(size):
    return lambda case: case.but(shape=(*case.shape[:-1], size))


QUANTIZE = {
    "rows": classes(_rows, 1, 5, 64, 259, 1100),
    "dimensions": classes(_inner, two=(), three=(3,), four=(2, 16)),
    "width": Listed("head_sizes", _width, classes(_width, 32, 96, 128, 1024, 5120)),
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "values": values("among", "zeros", "midpoints", "scale-boundaries", "extremes"),
    "strides": STRIDES,
}
QUANTIZE_CROSSING = Crossing(
    rows=90,
    main=("dimensions", "dtype", "strides", "values"),
    cost=lambda case: math.prod(case.shape) / 6e5,
    builds=30,
    built=("dimensions", "width", "dtype", "strides"),
)


def _widest(width):
    return lambda case: case.but(lengths=(width,) * len(case.lengths))


def _past(over):
    return lambda case: case.but(lengths=tuple(n + over for n in case.lengths))


def _row_count(count):
    return lambda case: case.but(lengths=case.lengths[:1] * count)


def _lengths(others):
    """The last row stays whole, and the others take these lengths in turn."""

    def change(case):
        width, count = max(case.lengths), len(case.lengths)
        turns = [min(length, width) for length in others(width, case.k)]
        lengths = (*(turns[n % len(turns)] for n in range(count - 1)), width)
        return case.but(lengths=lengths, width=width)

    return change


TOPK = {
    "width": classes(_widest, 256, 2048, 8192, 16_384, 65_536),
    "remainder": classes(_past, ragged=333, whole=0, one_over=1, one_short=-1),
    "rows": classes(_row_count, 1, 4, 19, 70, 140, 520),
    "k": values("k", 8, 512, 1024, 1500, 2048, any_k=77),
    "lengths": classes(
        _lengths,
        equal=lambda width, k: [width],
        ragged=lambda width, k: [width * 2 // 3, width - 1, width // 7, width // 2, width],
        around_k=lambda width, k: [k + 1, k, k - 1, k // 2, 2 * k],
        negative_lengths=lambda width, k: [-1, 0, width // 3, 1, -width],
    ),
    "scores": values(
        "pattern", "noise", "few-values", "one-bin", "negative", "infinities", "last-bits", "ramp"
    ),
    "strides": STRIDES,
    "padding": PADDING,
    "buffers": REUSE,
}
TOPK_CROSSING = Crossing(
    rows=150,
    main=("k", "lengths", "strides", "padding"),
    cost=lambda case: len(case.lengths) * (max(case.lengths) + 2 * case.k) / 1.3e6,
    inputs=setting(ends_count=True),
)

_HEADS = {
    "heads": values("heads", 4, 16, 32, 64, other_head_counts=24),
    "head size": listed("head_sizes", "head_size", 64, 128),
}
_PAGES = {"layout": values("layout", *LAYOUTS), "page size": listed("page_sizes", "block", *BLOCKS)}
_CACHE = values("cache", mxfp4_cache="mxfp4", fp8_cache="fp8")
_FORMS = _CACHE | values("turns", "first-pairs", "first-halves")
_WRITING = {
    "step": values(
        "requests",
        decode=((1, 63), (1, 66), (1, 2)),
        verify=((3, 63), (3, 66), (2, 3)),
        prefill=((35, 35), (11, 131)),
        mixed=((1, 10), (2, 65), (9, 9), (7, 131)),
    ),
    **batch_axes(
        verify=(2, 3, 4, 8),
        prefill=(9, 64, 131, 1030),
        contexts=(0, 50, 1100, 8300, 66_000),
        counts=(1, 4, 19, 70, 270),
    ),
    "table": values("small_dtype", "bfloat16", "float32"),
    "weights": values("other_weights", like_the_table=False, unlike_the_table=True),
    "magnitudes": values("sizes", ordinary=(-3, 3), small=(-14, -8), large=(5, 30)),
    "zeros": values("zeros", none=False, some=True),
    **_HEADS,
    "form": _FORMS,
}
K_STORE = {
    **_WRITING,
    **_PAGES,
    "ratio": values("ratio", every_token=1, compression=2),
    "eps": values("eps", 1e-6, 1e-5, 0.01),
    **PAGED,
    "padding": DROPPED_ROWS,
}
K_STORE_CROSSING = Crossing(
    rows=110,
    main=("step", "requests", "ratio", "head size", "page size", "table"),
    cost=lambda case: _tokens(case) / 4000 + _longest(case) / 1e5 + len(case.requests) / 1000,
    builds=28,
    built=("table", "weights", "head size", "page size", "ratio", "form"),
)
Q_QUANTIZE = _WRITING | {"strides": STRIDES, "buffers": REUSE}
Q_QUANTIZE_CROSSING = Crossing(
    rows=100,
    main=("step", "context", "head size", "table", "weights"),
    cost=lambda case: _tokens(case) * case.heads * case.head_size / 5e5 + _longest(case) / 1.5e5,
    builds=22,
    built=("table", "weights", "heads", "head size", "strides", "form"),
)


def _scoring(contexts, **steps):
    return {
        "step": values("requests", **steps),
        **batch_axes(
            verify=(2, 3, 4, 8),
            prefill=(9, 33, 64, 270),
            contexts=contexts,
            counts=(1, 4, 19, 70, 140),
        ),
        **_HEADS,
        "cache": _CACHE,
        **_PAGES,
        "ratio": classes(lambda r: lambda case: case.at_ratio(r), every_token=1, compression=2),
        "splits": values("splits", own_splits=None, one_slice=1, slices=3),
        **PAGED,
    }


def _scoring_cost(case):
    ratio, layers = case.layers[0][1], len(case.layers)
    products = sum(new * end for new, end in case.requests) / ratio * case.heads
    keys = sum(end + case.block for _, end in case.requests) / ratio * case.head_size
    scores = _tokens(case) * (_longest(case) / ratio + case.k + case.heads * case.head_size / 8)
    return layers * (products / 1e7 + keys / 3e6 + scores / 1.2e6 + len(case.requests) / 600)


LOGITS = _scoring(
    (0, 50, 300, 1100, 4200, 16_500),
    decode=((1, 150), (1, 33)),
    multi_query=((3, 130), (3, 33)),
    ragged_multi_query=((3, 130), (1, 33), (2, 70)),
    prefill=((10, 70),),
    mixed=((1, 70), (2, 9), (11, 40)),
) | {"scales": values("pattern", "noise", "exact", "negative", wide_scales="wide")}
LOGITS_CROSSING = Crossing(
    rows=125,
    main=("step", "requests", "ratio", "head size", "padding"),
    cost=_scoring_cost,
    builds=24,
    built=("step", "heads", "head size", "cache", "page size", "ratio"),
)


def _k(k):
    """The pool holds twice k entries, and the longest row more than that."""

    def change(case):
        block, ratio = case.candidate_block, case.layers[0][1]
        pool = max(4, 2 ** math.ceil(math.log2(2 * k / block)))
        entries = pool * block if case.has_candidates else k
        return reaching(case, ratio * (entries + entries // 8 + 8)).but(k=k, pool=pool)

    return change


LAYER = {
    # First, since the ratio applies to these layers.
    "roles": values("layers", dense=DENSE, candidates=TWO_LEVELS, consumer=TWO_LEVELS[1:]),
    **_scoring(
        (0, 600, 4200, 16_500),
        decode=((1, 600), (1, 33)),
        multi_query=((2, 530), (2, 33)),
        ragged_multi_query=((3, 530), (1, 33), (2, 70)),
        prefill=((9, 520),),
        mixed=((1, 600), (2, 9), (11, 40)),
    ),
    "candidate block": values("candidate_block", 8, 4, 32),
    "k": classes(_k, 512, 2048, any_k=24),
    "scores": values("pattern", "noise", "negative", "ties"),
    "consumers": values("gather", own_choice=None, gather=True, masked=False),
    "logits budget": values("logits_budget", ample=None, several_chunks=2**18),
}
LAYER_CROSSING = Crossing(
    rows=120,
    main=("roles", "step", "requests", "ratio", "padding"),
    cost=_scoring_cost,
    builds=12,
    built=(
        "roles",
        "heads",
        "head size",
        "cache",
        "page size",
        "ratio",
        "candidate block",
        "k",
        "consumers",
    ),
)
