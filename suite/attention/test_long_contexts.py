"""Long contexts in which single keys decide the answer."""

import pytest

from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = pytest.mark.attention

each_pattern = pytest.mark.parametrize("pattern", ["needles", "census"])


def test_all_64_segments_hold_keys(rig):
    """The one such case that the interpreter has time for."""
    check(rig, ATTENTION, Case(requests=((1, 8190),), heads=(8, 1), pattern="census", splits=64))


@each_pattern
@named("splits", {"one-pass": 1, "16-segments": 16, "64-segments": 64, "own-policy": None})
def test_32k_decode(rig, splits, pattern):
    case = Case(requests=((1, 32768),), heads=(64, 1), pattern=pattern, splits=splits)
    check(rig, ATTENTION, case)


@each_pattern
@named(
    "case",
    {
        "past-2^16": Case(requests=((1, 70001),), heads=(32, 1)),
        "verify": Case(requests=((4, 20002),), heads=(16, 1), splits=64),
        "diffkv": Case(requests=((1, 16385),), heads=(32, 1), head_size=(192, 128)),
        "fp8": Case(requests=((1, 12289),), heads=(32, 1), fp8=True),
        "window": Case(requests=((1, 20011), (2, 4099)), heads=(16, 1), window=4097, splits=16),
        "wide-window": Case(requests=((1, 34000),), heads=(16, 1), window=33000),
        "beside-short": Case(requests=((1, 3), (1, 17000), *((1, 100),) * 6), heads=(16, 1)),
        "prefill": Case(requests=((1100, 1100),), heads=(2, 1)),
        "chunked-prefill": Case(requests=((130, 8300),), heads=(2, 1)),
    },
)
def test_long(rig, case, pattern):
    check(rig, ATTENTION, case.but(pattern=pattern))


@named("requests", {"decode": ((1, 700), (1, 400)), "mixed": ((150, 600), (4, 514), (1, 513))})
def test_window_at_the_end_of_a_million_tokens(rig, requests):
    check(rig, ATTENTION, Case(requests=requests, heads=(4, 1), window=300, forgotten=2**20 - 256))


def test_128_verifications_over_an_fp8_cache(rig):
    """The one batch shape at which https://github.com/ROCm/aiter/pull/3295 faults."""
    check(rig, ATTENTION, Case(requests=((3, 1024),) * 128, heads=(8, 1), fp8=True, repeats=True))


def test_prefill_of_8k_tokens(rig):
    check(rig, ATTENTION, Case(requests=((8200, 8200),), heads=(1, 1)))


def test_more_than_2_to_the_16_tokens_in_a_step(rig):
    check(rig, ATTENTION, Case(requests=((257, 257),) * 256, heads=(1, 1), pattern="noise"))


def test_128k_decode(rig):
    check(rig, ATTENTION, Case(requests=((1, 131073),), heads=(16, 1), pattern="census"))
