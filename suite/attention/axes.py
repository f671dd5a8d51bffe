"""The properties on which attention kernels change their path, and how they are crossed."""

from suite.common.axes import PAGED, Crossing, classes, listed, setting, values
from suite.common.batch_axes import batch_axes, reaching
from suite.common.drawing import DTYPES

_KEYS_BEHIND = 20  # that a window or a chunk hides at least


def _kv_heads(count):
    return lambda case: case.but(heads=(case.heads[0] // case.heads[1] * count, count))


def _group(size):
    return lambda case: case.but(heads=(size * case.heads[1], case.heads[1]))


def _window(size):
    return lambda case: reaching(case, size + _KEYS_BEHIND).but(window=size)


def _chunk(size):
    def change(case):
        page = case.page_size or 1
        return reaching(case, -(-size // page) * page + _KEYS_BEHIND).but(chunk=size)

    return change


def _cost(case):
    (heads, kv_heads), width, page = case.heads, sum(case.sizes), case.page_size
    tokens = sum(new for new, _ in case.requests)
    pages = max(16, sum(-(-keys // page) for _, keys in case.requests))
    scores = sum(new * keys for new, keys in set(case.requests)) * heads
    drawn = sum(new * heads + keys * kv_heads for new, keys in set(case.requests)) * width
    elements = (tokens * heads + pages * page * kv_heads / 3) * width + 2 * drawn
    return (elements + scores * (4 + width / 60)) / 1e7


AXES = {
    "step": values(
        "requests",
        decode=((1, 200), (1, 33)),
        uniform_multi_query=((4, 130), (4, 33)),
        multi_query=((4, 130), (3, 33)),
        prefill=((37, 70), (20, 20)),
        mixed=((1, 200), (3, 66), (19, 19), (1, 40)),
    ),
    **batch_axes(
        verify=(2, 4, 7, 16),
        prefill=(17, 64, 131, 530),
        contexts=(0, 50, 300, 1100, 4200, 16_500),
        counts=(1, 4, 19, 70, 270),
    ),
    "KV heads": classes(_kv_heads, 1, 2, 5, 8, 32),
    "group": classes(_group, 1, 2, 4, 7, 8, 24, 64),
    "head size": listed("head_sizes", "head_size", 32, 64, 80, 128, 256, diffkv=(192, 128)),
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "page size": listed("page_sizes", "page_size", 16, 48, 64, 256),
    "cache": values("fp8", plain_cache=False, fp8_cache=True)
    | values("fp8_queries", fp8_queries=True),
    "window": {"no-window": setting()}
    | classes(_window, 7, 128, 1024, window=69)
    | classes(_chunk, chunk=96, long_chunk=1024),
    "softcap": {"no-softcap": setting()} | values("softcap", 30.0, 50.0, softcap=5.0),
    "sinks": values("sinks", no_sinks=False, sinks=True),
    "scale": {
        "unusual": setting(),
        "usual": lambda case: case.but(scale=(case.sizes[0] or 128) ** -0.5),
        "one": setting(scale=1.0),
    },
    "splits": values("splits", own_splits=None, one_pass=1, segments=5),
    "pool": values("pool", "fused", "interleaved", "separate"),
    **PAGED,
}
CROSSING = Crossing(
    rows=210,
    main=("step", "requests", "KV heads", "group", "cache", "dtype", "sinks"),
    cost=_cost,
    builds=35,
    built=(
        "step",
        "new tokens",
        "group",
        "head size",
        "dtype",
        "page size",
        "cache",
        "splits",
    ),
    switched=("softcap",),
    inputs=setting(pattern="landmarks", repeats=True),
)
