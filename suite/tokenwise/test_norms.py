"""The two norms. Unless a case names a pattern, its rows take them all in turns."""

import pytest

from suite.common.drawing import DTYPES
from suite.common.operation import check
from suite.naming import named
from suite.tokenwise.norms import GATED_NORM, NORM, GatedNormCase, NormCase

pytestmark = pytest.mark.tokenwise


@pytest.mark.parametrize("width", [1, 3, 8, 769, 1536, 5120, 7168, 8192, 8200, 16384, 18432])
def test_width(rig, width):
    check(rig, NORM, NormCase(tokens=7, width=width))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["integers", "outlier", "near-eps", "large", "zeros"])
def test_pattern(rig, pattern, dtype):
    check(rig, NORM, NormCase(pattern=pattern, dtype=dtype, eps=1e-5))


@pytest.mark.parametrize(("heads", "width"), [(1, 64), (40, 128), (16, 256), (2, 512)])
def test_query_and_key_norm(rig, heads, width):
    case = NormCase(heads=heads, width=width, residual=False, weight_offset=1.0, fused=True)
    check(rig, NORM, case.but(tokens=19))


def test_layer_norm_of_an_indexer_key(rig):
    check(rig, NORM, NormCase(width=128, residual=False, centered=True, fp32_weight=True))


@named(
    "case",
    {
        "qwen": GatedNormCase(tokens=9, heads=64),
        "mamba": GatedNormCase(tokens=7, heads=1, width=8192, gate_first=True),
        "near-eps": GatedNormCase(pattern="near-eps", gate_first=True, eps=1e-5),
    },
)
def test_gated_norm(rig, case):
    check(rig, GATED_NORM, case)
