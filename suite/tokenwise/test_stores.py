"""The KV and latent stores. Each case compares every byte of the cache."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import named
from suite.tokenwise.stores import KV_STORE, LATENT_STORE, KvCase, LatentCase

pytestmark = pytest.mark.tokenwise

CACHES = {
    "16-bit": {},
    "fp8": {"fp8": True},
    "fp8-ties": {"fp8": True, "descales": (1.0, 2.0**-3)},
}
each_format = pytest.mark.parametrize("format", ["plain", "v32", "v4"])


@pytest.mark.parametrize("dtype", DTYPES)
@named("cache", CACHES)
def test_every_finite_value(rig, cache, dtype):
    """So every tie, subnormal and saturation of fp8 is met."""
    check(rig, KV_STORE, KvCase(tokens=67, heads=8, every_value=True, dtype=dtype, **cache))


@pytest.mark.parametrize(("heads", "size"), [(1, 8), (3, 72), (5, 100), (2, 512), (96, 128)])
def test_heads_and_size(rig, heads, size):
    check(rig, KV_STORE, KvCase(tokens=5, heads=heads, head_size=size))


def test_values_wider_than_keys(rig):
    check(rig, KV_STORE, KvCase(head_size=(64, 160), fp8=True))


@pytest.mark.parametrize("page_size", [3, 32, 128, 528])
def test_prefill_through_pages(rig, page_size):
    check(rig, KV_STORE, KvCase(tokens=600, heads=1, page_size=page_size, prefill=True))


@pytest.mark.parametrize("pool", ["interleaved", "fused", "separate-caches"])
def test_pool(rig, pool):
    check(rig, KV_STORE, KvCase(pool=pool, dropped=True, off=(Condition.POISON,)))


def test_values_alone_at_huge_offsets(rig):
    check(rig, KV_STORE, KvCase(pool="separate-caches", far="v_cache"))


@named(
    "case",
    {
        "page-numbers-past-16-bits": KvCase(first_page=2**16 - 8),
        "slots-past-24-bits": KvCase(heads=1, head_size=64, first_page=2**20 + 1, off=CONTIGUOUS),
        "huge-contiguous-pool": KvCase(off=(Condition.STRIDED_CACHE,)),
    },
)
def test_far_slots(rig, case):
    check(rig, KV_STORE, case)


@each_format
def test_latent_format(rig, format):
    check(rig, LATENT_STORE, LatentCase(tokens=67, format=format, dropped=True))


@each_format
def test_latent_prefill_in_a_huge_contiguous_pool(rig, format):
    case = LatentCase(tokens=150, format=format, page_size=32, prefill=True)
    check(rig, LATENT_STORE, case.but(off=(Condition.STRIDED_CACHE, Condition.POISON)))


@pytest.mark.parametrize("format", ["v32", "v4"])
@pytest.mark.parametrize("condition", ["odd-strides", "unmapped-edges"])
def test_packed_condition(rig, condition, format):
    check(rig, LATENT_STORE, LatentCase(tokens=9, format=format, also=(Condition(condition),)))
