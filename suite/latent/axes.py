"""The properties on which latent kernels change their path, and how they are crossed."""

from suite.common.axes import PAGED, REUSE, STRIDES, Crossing, classes, listed, setting, values
from suite.common.batch_axes import batch_axes, reaching
from suite.latent.case import KEY_SIZES
from suite.latent.merge import DTYPES

_SHARED = {
    "heads": values("heads", 1, 8, 16, 20, 64, 128),
    "result": {"out-alone": setting(), "lse": setting(lse=True), "sinks": setting(sinks=True)},
    "splits": {
        "own-splits": setting(units=None),
        "few-units": setting(units=5),
        "one-pass": setting(splits=1),
        "segments": setting(splits=3),
    },
}


def _window(size):
    return lambda case: reaching(case, size + 20).but(window=size)


def _dense_cost(case):
    distinct = {(*request, n % 7) for n, request in enumerate(case.requests)}
    pages = max(16, sum(-(-end // case.page_size) for _, end in case.requests))
    rows = sum(new for new, _ in case.requests) * case.heads
    oracle = sum(
        end * (12 + new * case.heads / 5) + 12 * new * case.heads for new, end, _ in distinct
    )
    return (oracle + 8 * rows + pages * case.page_size) / 4e4


DENSE = {
    "step": values(
        "requests",
        decode=((1, 200), (1, 33)),
        uniform_multi_query=((2, 130), (2, 33)),
        multi_query=((4, 130), (3, 33)),
        prefill=((19, 70), (17, 17)),
        mixed=((1, 200), (3, 66), (17, 19), (1, 40)),
    ),
    **batch_axes(
        verify=(2, 3, 5, 16),
        prefill=(17, 20, 33, 70),
        contexts=(0, 50, 300, 2100),
        counts=(1, 4, 19, 140),
    ),
    **_SHARED,
    "head size": listed("head_sizes", "head_size", *KEY_SIZES),
    "page size": listed("page_sizes", "page_size", 16, 48, 64, 256),
    "cache": values("fp8", plain_cache=False, fp8_cache=True),
    "window": {"no-window": setting()} | classes(_window, window=69),
    "softcap": values("softcap", no_softcap=None, softcap=5.0),
    **PAGED,
}
DENSE_CROSSING = Crossing(rows=56, main=("step", "cache", "result"), cost=_dense_cost)


def _longest(length):
    """Of five rows. The others end just before and after a tile, or have hardly any key."""
    lengths = length, min(length, 65), 1, min(length - 1, 63), length // 2 + 1
    return setting(lengths=lengths)


def _second(longest):
    """Its rows are long where the first source's are short, and one is empty."""
    lengths = longest // 2, 0, longest, 1, longest - 1
    return lambda case: case.but(second=lengths[: len(case.lengths)])


def _tokens(count):
    def change(case):
        second = case.second and case.second[:count]
        return case.but(lengths=case.lengths[:count], second=second, tokens=count)

    return change


def _sparse_cost(case):
    keys = sum(case.lengths + (case.second or ()))
    listed = case.rows * (max(case.lengths) + max(case.second or (0,)) + 32)
    pools = 16 * (case.page_size + 32)
    return (
        keys * (16 + case.heads / 5)
        + listed * (1 + case.heads / 50)
        + 8 * case.rows * case.heads
        + pools
    ) / 4e4


SPARSE = {
    "list": classes(_longest, 7, 128, 130, 512, 2048),
    "sources": {"one-source": setting()} | classes(_second, 512, two_sources=70),
    "step": classes(_tokens, one_row=1, decode=5, batch=33, prefill=140),
    **_SHARED,
    "format": {
        "v4": setting(format="v4"),
        "v32": setting(format="v32"),
        "any-scales": setting(format="v32", any_scales=True),
        "plain": setting(format="plain", head_size=576),
        "plain-512": setting(format="plain", head_size=512),
        "fp8-cache": setting(format="plain", fp8=True),
    },
    "page size": listed("page_sizes", "page_size", 2, 32, 48, 64, 256),
    "holes": values("holes", "leading", "trailing", holes="scattered"),
    "order": values("order", "any", "rising", "window"),
    "past the length": values("beyond", "keys", "negative"),
    **PAGED,
}
SPARSE["holes"] = {"no-holes": setting()} | SPARSE["holes"]
SPARSE_CROSSING = Crossing(rows=64, main=("format", "sources", "result"), cost=_sparse_cost)

MERGE = {
    "tokens": values("tokens", 1, 7, 300),
    "heads": values("heads", 1, 5, 16, 128),
    "head size": listed("head_sizes", "head_size", 72, 128, 512),
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "result": values("lse", out_alone=False, lse=True),
    "output": values("in_place", apart=False, in_place=True),
    "parts": values("empty", both_have_keys=False, empty_parts=True),
    "strides": STRIDES,
    "buffers": REUSE,
}
MERGE_CROSSING = Crossing(
    rows=16,
    main=("result", "output", "parts"),
    cost=lambda case: case.tokens * case.heads * case.head_size / 1e6,
    builds=8,
    built=("head size", "dtype", "result"),
)
