"""The interpreter's bf16 and fp8, against answers worked out apart from it.

With a GPU the same kernels run there, which shows that the corrections are what silicon does.
"""

import pytest
import torch

from infercts.harness.cases.machine import this_machine
from reference.mxfp4 import dequantize
from suite.common.drawing import Draws

pytestmark = pytest.mark.selftest


@pytest.fixture(params=["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz"])
def narrow(request):
    card = this_machine().card
    if card and request.param.startswith("float8") and request.param != f"float8_{card.target.fp8}":
        pytest.skip(f"this card has no {request.param}")
    return getattr(torch, request.param)


def on_device(*tensors):
    return [tensor.to(this_machine().device) for tensor in tensors]


def converted(kernels, values, dtype, rounding=None):
    padded = torch.cat([values, values[:1].expand(-len(values) % 1024)])
    source, result = on_device(padded, torch.empty(len(padded), dtype=dtype))
    kernels.convert[(len(padded) // 1024,)](source, result, 1024, rounding)
    return result.cpu()[: len(values)].double()


def every_value(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def neighbours(dtype):
    """Each finite value that is not negative, and the next. Even ones have even indices."""
    values = every_value(dtype).double()
    ladder = values[values.isfinite()].abs().unique()
    return ladder[:-1], ladder[1:]


def test_widening_is_exact_for_every_value(kernels, narrow):
    values = every_value(narrow)
    got = converted(kernels, values, torch.float32)
    torch.testing.assert_close(got, values.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_narrowing_rounds_to_nearest_and_ties_to_even(kernels, narrow, sign):
    low, high = neighbours(narrow)
    even = torch.where(torch.arange(len(low)) % 2 == 0, low, high)
    for share, want in (0.4375, low), (0.5, even), (0.5625, high):
        between = sign * (low + share * (high - low))
        assert torch.equal(converted(kernels, between.float(), narrow), sign * want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_toward_zero(kernels, dtype):
    low, high = neighbours(dtype)
    between = -(low + 0.75 * (high - low))
    assert torch.equal(converted(kernels, between.float(), dtype, "rtz"), -low)


def test_overflow_saturates_in_fp8_alone(kernels, narrow):
    limit = torch.finfo(narrow).max if narrow.itemsize == 1 else torch.inf
    got = converted(kernels, torch.tensor([3.4e38, -3.4e38]), narrow)
    assert got.tolist() == [limit, -limit]


def test_integers_become_bf16(kernels):
    integers = torch.tensor([0, 1, -7, 256, 257, 259], dtype=torch.int32)
    assert converted(kernels, integers, torch.bfloat16).tolist() == [0, 1, -7, 256, 256, 260]


@pytest.mark.parametrize(
    ("operation", "answer"),
    [
        ("add", lambda x, y: x + y),
        ("multiply", lambda x, y: x * y),
        ("negate", lambda x, y: -x),
        ("less", lambda x, y: x < y),
        ("maximum", torch.maximum),
        ("constant", lambda x, y: x * 1.5),
        ("fma", lambda x, y: x * y + x),
        ("cumsum", lambda x, y: x.cumsum(0)),
        ("cumprod", lambda x, y: torch.where(x < 0, -2.0, 0.5).cumprod(0)),
        ("argmax", lambda x, y: y.argmax().expand(64)),
        ("max", lambda x, y: x.max().expand(64)),
        ("sum", lambda x, y: x.sum().expand(64)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bf16_arithmetic(kernels, operation, answer):
    draws = Draws(0)
    # Small integers keep sums exact in any order; the other operand makes results round.
    x, y = draws.uniform(-3, 3, 64).round().bfloat16(), draws.normal(64).bfloat16()
    a, b, result = on_device(x, y, torch.empty(64))
    kernels.compute[(1,)](a, b, result, operation)
    assert torch.equal(result.cpu(), answer(x.double(), y.double()).bfloat16().float())


def test_dot(kernels, narrow):
    x, y = Draws(0).uniform(-4, 4, 2, 32, 32).round()
    a, b, result = on_device(x.to(narrow), y.to(narrow), torch.empty(32, 32))
    kernels.multiply_matrices[(1,)](a, b, result)
    assert torch.equal(result.cpu().double(), x @ y)


def test_range_with_a_loaded_bound(kernels):
    bound, result = on_device(*torch.tensor([[5], [0]], dtype=torch.int32))
    kernels.count_to[(1,)](bound, result)
    assert result.item() == 5


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("flag", "want"), [(2, [1, 1, 0, 0]), (-2, [0, 0, 0, 0])])
def test_scalar_comparison_in_a_mask(kernels, flag, want, dtype):
    flags, result = on_device(torch.tensor([flag], dtype=dtype), torch.zeros(4, dtype=torch.int32))
    kernels.fill_if_positive[(1,)](flags, result)
    assert result.tolist() == want


def test_annotated_integer_is_wide(kernels):
    (result,) = on_device(torch.zeros(1, dtype=torch.int64))
    kernels.multiply_integers[(1,)](result, 2**20 + 3, 2**20)
    assert result.item() == (2**20 + 3) * 2**20


def test_maximum_and_minimum_pass_over_nan(kernels):
    (x,) = on_device(torch.full((2,), torch.nan))
    kernels.clamp_to_unit[(1,)](x, num_warps=1)
    assert x.tolist() == [0, 1]


def test_fp4_dot_is_exact(kernels):
    draws = Draws(0)
    a, b = ((draws.bytes(0, 256, 64, 64), draws.bytes(126, 129, 64, 4)) for _ in range(2))
    *operands, result = on_device(*a, *b, torch.empty(64, 64))
    kernels.multiply_fp4[(1,)](*operands, result)
    assert torch.equal(result.cpu().double(), dequantize(*a) @ dequantize(*b).T)
