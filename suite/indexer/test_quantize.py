"""MXFP4 quantisation on its own, bit for bit but for the sign of zero."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS, PLAIN
from suite.common.drawing import inside
from suite.common.operation import check
from suite.common.properties import matches_the_oracle, property_test, seeded_test
from suite.indexer.operations import QUANTIZE
from suite.indexer.quantize import DTYPES, SPECIAL
from suite.indexer.quantize import QuantizeCase as Case
from suite.naming import named

pytestmark = pytest.mark.indexer


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", SPECIAL)
def test_values(rig, inputs, dtype):
    size = inside([128], rig.scope("mxfp4_quantize").head_sizes)[0]
    check(rig, QUANTIZE, Case(inputs=inputs, dtype=dtype, shape=(size,)))


@named(
    "shape",
    {
        "one-group": (32,),
        "no-rows": (0, 128),
        "three-groups": (5, 96),
        "heads": (7, 3, 128),
        "five-dimensions": (2, 3, 1, 5, 64),
        "wide": (3, 7168),
        "many-rows": (70_001, 32),
    },
)
def test_shape(rig, shape):
    check(rig, QUANTIZE, Case(shape=shape))


@named(
    "case",
    {
        "plain": Case(off=PLAIN),
        "contiguous": Case(off=CONTIGUOUS),
        "odd-strides": Case(shape=(5, 3, 128), also=(Condition.ODD_STRIDES,)),
        "reuse": Case(also=(Condition.REUSE,)),
        "values-at-huge-offsets": Case(far="values"),
        "scales-at-huge-offsets": Case(far="scales"),
    },
)
def test_serving(rig, case):
    check(rig, QUANTIZE, case)


test_seeded = seeded_test(QUANTIZE, 6)
test_any_tensor_matches_the_oracle = property_test(matches_the_oracle(QUANTIZE))
