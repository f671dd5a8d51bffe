"""RoPE: the columns that turn, and those that must stay."""

import pytest

from infercts.protocol import Condition
from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import named
from suite.tokenwise.rope import DEEPSEEK, LLAMA, ROPE, RopeCase

pytestmark = pytest.mark.tokenwise

each_pairing = named("interleaved", {"halves": False, "interleaved": True})


@named(
    "case",
    {
        "llama": LLAMA,
        "gpt-oss": RopeCase(heads=(64, 8), head_size=64, interleaved=False),
        "qwen": RopeCase(heads=(16, 2), head_size=256, columns=64, interleaved=False),
        "deepseek": DEEPSEEK.but(heads=(128, 1)),
        "deepseek-output": DEEPSEEK.but(
            heads=(64, 0), head_size=512, offset=448, inverse=True, fp32_table=True
        ),
        "gemma": RopeCase(heads=(8, 1), head_size=512, interleaved=False),
    },
)
def test_model_shape(rig, case):
    check(rig, ROPE, case.but(tokens=130), smaller=case.but(tokens=3))


@each_pairing
@pytest.mark.parametrize(("offset", "columns"), [(0, 2), (0, 42), (0, 96), (5, 66), (32, 64)])
def test_columns(rig, offset, columns, interleaved):
    case = RopeCase(head_size=128, offset=offset, columns=columns, interleaved=interleaved)
    check(rig, ROPE, case.but(tokens=9, pattern="exact"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_range_of_the_type(rig, dtype):
    check(rig, ROPE, RopeCase(pattern="wide", dtype=dtype))


def test_more_key_heads_than_query_heads(rig):
    check(rig, ROPE, RopeCase(heads=(2, 6)))


@pytest.mark.parametrize("first", [2048, 2**15 - 150, 2**17 - 150, 2**20, 2**24])
def test_late_positions(rig, first):
    """Past what fp16, 16 bits, a usual table and fp32 hold."""
    case = RopeCase(first_position=first, off=(Condition.HUGE_OFFSETS,))
    check(rig, ROPE, case.but(columns=16) if first > 2**20 else case)
