"""Paged attention, one feature at a time, in one pass, in segments, and as the backend likes."""

import pytest

from infercts.results.records import Outcome
from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import each_target, named

pytestmark = pytest.mark.attention

each_split = named(
    "splits", {"one-pass": 1, "16-segments": 16, "64-segments": 64, "own-policy": None}
)
DECODE = ((1, 1), (1, 129), (1, 320))
VERIFY = ((4, 4), (3, 130))  # the second one's tokens straddle a tile's edge
MIXED = ((1, 200), (19, 19), (3, 66))


@each_split
@named("head_size", {"standard": None, "diffkv": (192, 128)})
@named(
    "case",
    {
        "decode": Case(requests=DECODE, heads=(8, 1)),
        "verify": Case(requests=VERIFY, heads=(4, 1)),
        "prefill": Case(requests=((37, 37), (20, 141)), heads=(1, 1)),
        "mixed": Case(requests=MIXED, heads=(2, 1), pattern="census"),
    },
)
def test_batch(rig, case, head_size, splits):
    check(rig, ATTENTION, case.but(head_size=head_size, splits=splits))


@each_split
@named(
    "case",
    {
        "window": Case(requests=((1, 300), (5, 133), (1, 7)), window=69),
        "softcap": Case(requests=VERIFY, softcap=5.0, pattern="noise"),
        "sinks": Case(requests=((1, 200), (1, 1)), sinks=True, pattern="noise"),
        "fp8": Case(requests=DECODE, fp8=True, pattern="noise"),
        "float16": Case(requests=VERIFY, dtype="float16", pattern="noise"),
        "all": Case(requests=VERIFY, window=40, softcap=9.0, sinks=True, fp8=True, pattern="noise"),
    },
)
def test_scoring(rig, case, splits):
    check(rig, ATTENTION, case.but(splits=splits, heads=(6, 1)))


@named(
    "descales",
    {"k-is-1": (1.0, 0.37), "v-is-1": (0.37, 1.0), "large": (3.7, 21.0), "subnormal": (256.0, 1e3)},
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_descales(rig, dtype, descales):
    case = Case(requests=((1, 40),), pattern="noise", dtype=dtype, fp8=True, splits=1)
    check(rig, ATTENTION, case.but(descales=descales))


@pytest.mark.parametrize("scale", [1.0, 3.0, 2**-10])
def test_scale(rig, scale):
    check(rig, ATTENTION, Case(requests=((1, 40),), pattern="noise", scale=scale, splits=1))


@pytest.mark.parametrize("window", [1, 2, 16, 64, 65, 1000, 2**20])
def test_window(rig, window):
    """With small windows, whole tiles are masked for some rows of a prefill and not for others."""
    requests = ((70, 150), (1, 65), (1, 66))
    check(rig, ATTENTION, Case(requests=requests, heads=(3, 1), window=window))


@named("new", {"decode": 1, "verify": 4, "prefill": 20})
@pytest.mark.parametrize("window", [256, 1024])
def test_window_at_the_edges_of_tiles(rig, window, new):
    """The first query's window starts at, before or behind an edge; or the last one's does."""
    requests = tuple((new, 128 + shift + window + new - 1) for shift in sorted({-1, 0, 1, 1 - new}))
    case = Case(requests=requests, heads=(4, 1), window=window, pattern="census")
    check(rig, ATTENTION, case, large=window > 256)


@named("heads", {f"{q}-to-{kv}": (q, kv) for q, kv in [(3, 3), (6, 2), (7, 1), (16, 1), (40, 2)]})
def test_gqa_ratio(rig, heads):
    check(rig, ATTENTION, Case(requests=((1, 100), (3, 20)), heads=heads, splits=1))


@named(
    "case",
    {
        "32-to-8": Case(requests=((1, 130),), heads=(32, 8), splits=1),
        "40-to-40": Case(requests=((1, 300), (2, 20)), heads=(40, 40), pattern="noise"),
        "64-to-4-diffkv": Case(requests=((1, 3000),) * 2, heads=(64, 4), head_size=(192, 128)),
        "64-to-8-window-sinks": Case(
            requests=((1, 2000), (60, 200)), heads=(64, 8), head_size=64, window=128, sinks=True
        ),
    },
)
def test_head_counts_of_real_models(rig, case):
    check(rig, ATTENTION, case)


def test_more_query_heads_than_a_tile_has_rows(rig):
    check(rig, ATTENTION, Case(requests=((1, 70),), heads=(142, 1), pattern="census", splits=1))


@pytest.mark.parametrize(
    "head_size",
    [32, 40, 64, 72, 80, 96, 112, 160, 224, 256, 512, (64, 128), (80, 48), (576, 512)],
    ids=lambda size: "-".join(map(str, size)) if isinstance(size, tuple) else str(size),
)
def test_head_size(rig, head_size):
    requests = ((1, 90), (1, 17))
    case = Case(requests=requests, heads=(2, 1), head_size=head_size, pattern="noise")
    for splits in 2, 1:  # each has a store of its own
        check(rig, ATTENTION, case.but(splits=splits))


@pytest.mark.parametrize("page_size", [16, 32, 48, 64, 128, 256, 528, 2048])
def test_page_size(rig, page_size):
    requests = ((1, 2 * page_size + 1), (1, page_size))
    case = Case(requests=requests, heads=(4, 1), page_size=page_size, pattern="census", splits=1)
    check(rig, ATTENTION, case)


@named(
    "case",
    {
        "decode": Case(requests=((1, 700),), heads=(8, 1)),
        "verify": Case(requests=((4, 300), (4, 70)), heads=(8, 1)),
        "prefill": Case(requests=((150, 150), (1, 90), (40, 100)), heads=(4, 2)),
        "1030-requests": Case(
            requests=tuple((1, 1 + n * 37 % 101) for n in range(1030)), heads=(2, 1)
        ),
        "many-mixed": Case(requests=tuple((1 + n**2 % 23, 30 + n * 7) for n in range(70))),
    },
)
def test_backends_own_plan(rig, case):
    check(rig, ATTENTION, case)


@each_target()
def test_targets_fp8_format(rig, target):
    """Byte 0x38 is 1.0 in e4m3fn and 0.5 in gfx942's e4m3fnuz."""
    rig.require("paged_attention")
    rig.target = rig.machine.fit(target)
    if target.fp8 is None:
        rig.skip(Outcome.NOT_APPLICABLE, f"{target.name} has no fp8")
    if rig.target.fp8 != target.fp8:
        pytest.skip(f"this card has no {target.fp8}")
    case = Case(requests=((1, 200),), heads=(8, 1), fp8=True, pattern="noise")
    for splits in None, 1:
        check(rig, ATTENTION, case.but(splits=splits))
