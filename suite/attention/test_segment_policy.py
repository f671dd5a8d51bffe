"""The 16/64 segment rule. Host code only, so it runs everywhere, whatever the backend."""

import msgspec
import pytest
import torch

from infercts.kernels.attention.plan import SegmentPlanner
from infercts.targets import target_named
from suite.naming import named

pytestmark = [pytest.mark.attention, pytest.mark.sm120]

each_planner = named("k_size", {"standard": 128, "diffkv": 192})


class CountingAllocator:
    def __init__(self):
        self.calls = 0

    def __call__(self, shape, dtype):
        self.calls += 1
        return torch.empty(shape, dtype=dtype)


def make_planner(target="sm120", units=188, allocator=None, **fields):
    card = msgspec.structs.replace(target_named(target), compute_units=units)
    usual = {"query_heads": 8, "kv_heads": 1, "k_size": 128, "v_size": 128, "max_requests": 16}
    return SegmentPlanner(card, allocator or CountingAllocator(), **usual | fields)


def scratch_of(planner, requests, query_len=1, windowed=False):
    return planner.plan(requests, requests * query_len, query_len, windowed=windowed).scratch


@each_planner
@pytest.mark.parametrize(
    ("target", "kv_heads", "requests", "query_len", "segments", "rows"),
    [
        ("sm120", 1, 11, 1, 64, 11),
        ("sm120", 1, 12, 1, 16, 44),
        ("sm120", 8, 1, 1, 64, 4),
        ("sm120", 8, 2, 1, 16, 16),
        ("sm90", 1, 1, 1, 16, 16),
        ("sm120", 1, 2, 4, 64, 11),
        ("sm120", 1, 10, 4, 16, 44),
    ],
)
def test_segments_and_scratch(k_size, target, kv_heads, requests, query_len, segments, rows):
    allocator = CountingAllocator()
    planner = make_planner(target, allocator=allocator, kv_heads=kv_heads, k_size=k_size)
    allocations = allocator.calls

    scratch = scratch_of(planner, requests, query_len)

    assert scratch.segments == segments
    assert scratch.output.shape == (rows, 8, segments, 128)
    assert scratch.maximum.shape == scratch.exp_sum.shape == (rows, 8, segments)
    assert scratch.rows >= requests * query_len
    for part in "output", "maximum", "exp_sum":
        assert getattr(scratch, part).data_ptr() == getattr(planner.scratch, part).data_ptr()
        assert getattr(scratch, part).dtype == torch.float32
    assert allocator.calls == allocations


@each_planner
@pytest.mark.parametrize(
    ("target", "units", "requests", "segments"),
    [
        ("sm120", 170, 11, 16),  # an RTX 5090 is full with 11 requests
        ("sm120", 170, 10, 64),
        ("sm120", 176, 11, 16),  # 11 * 16 programs fill 176 units exactly
        ("sm120", 177, 11, 64),
        ("sm120", 16, 1, 16),
        ("sm121", 48, 1, 16),
        ("cdna4", 256, 1, 16),
    ],
)
def test_only_an_underfilled_sm120_gets_64(k_size, target, units, requests, segments):
    assert scratch_of(make_planner(target, units, k_size=k_size), requests).segments == segments


@each_planner
@pytest.mark.cdna3
@pytest.mark.parametrize(
    ("kv_heads", "requests", "segments"),
    [(1, 37, 64), (1, 38, 16), (8, 4, 64), (8, 5, 16)],  # 38 * 16 programs fill 304 units twice
)
def test_cdna3_gets_64_until_it_is_filled_twice(k_size, kv_heads, requests, segments):
    planner = make_planner("cdna3", 304, k_size=k_size, kv_heads=kv_heads, max_requests=64)
    assert scratch_of(planner, requests).segments == segments


@named(
    "sizing",
    {
        "drafts": ("sm90", {"drafts": 3}, 16 * 4),
        "parallel-drafts": ("sm90", {"drafts": 3, "parallel_drafting": True}, 16 * 7),
        "width-stops-at-8": ("sm90", {"drafts": 20}, 16 * 8),
        "threshold": ("sm90", {"kv_heads": 8, "max_requests": 256}, 16),
        "nearest-capture-size": (
            "sm90",
            {"kv_heads": 4, "max_requests": 256, "capture_sizes": [8, 24, 36, 64]},
            36,
        ),
        "drafts-at-64": ("sm120", {"drafts": 3}, 11 * 4),
        "quarter-rounds-up": ("sm120", {"kv_heads": 8, "max_requests": 5, "drafts": 2}, 4),
    },
)
def test_scratch_rows(sizing):
    target, fields, rows = sizing
    assert make_planner(target, **fields).scratch.rows == rows


def test_scratch_width_is_v_rounded_up():
    assert make_planner(k_size=192, v_size=96).scratch.output.shape[-1] == 128


@pytest.mark.parametrize(
    ("k_size", "requests", "query_len", "windowed", "splits"),
    [
        (128, 16, 1, False, True),
        (128, 17, 1, False, False),  # past the threshold of 128 / 8
        (128, 1, 1, True, True),
        (128, 1, 2, True, True),
        (128, 1, 9, True, False),
        (128, 1, 8, False, True),
        (128, 1, 9, False, False),
        (128, 8, 8, False, True),  # two blocks of 4 tokens each
        (128, 9, 5, False, False),
        (192, 9, 5, False, True),  # DiffKV counts requests, not blocks
        (192, 17, 1, False, False),
        (192, 1, 2, True, False),
        (192, 8, 16, False, True),
        (192, 1, 17, False, False),
        (192, 9, 16, False, False),  # more tokens than rows
    ],
)
def test_when_a_step_splits(k_size, requests, query_len, windowed, splits):
    shape = {"query_heads": 32, "kv_heads": 8, "k_size": k_size}
    planner = make_planner("sm90", max_requests=64, drafts=7, **shape)
    assert (scratch_of(planner, requests, query_len, windowed) is not None) == splits
