"""The suite accepts whatever the contract allows, and not only what the builtin kernels do."""

from functools import partial

import pytest

from suite.attention import test_features as features
from suite.attention import test_numerics as numerics
from suite.indexer import test_logits as logits
from suite.indexer import test_quantize as quantize
from suite.indexer import test_topk as topk
from suite.naming import named

pytestmark = pytest.mark.selftest

SHORT = topk.Case(lengths=(300, 97, 20, 0), k=32)


@named(
    "case",
    {
        "ties": partial(topk.test_pattern, pattern="few-values", shape=SHORT),
        "zeros-of-both-signs": partial(topk.test_pattern, pattern="around-zero", shape=SHORT),
        "nan": partial(topk.test_pattern, pattern="nans", shape=SHORT),
        "negative-zero": partial(quantize.test_values, inputs="zeros", dtype="bfloat16"),
        "own-page-layout": partial(logits.test_serving, case=logits.DECODE),
        "ignored-splits": partial(features.test_window, window=64),
        "rounded-weights": partial(numerics.test_scores_far_from_zero, dtype="bfloat16", splits=16),
    },
)
def test_contrary_backend_passes(rig_with, case):
    rig = rig_with("suite.selftest.backends.contrary")
    try:
        case(rig)
    except pytest.skip.Exception as skip:
        pytest.fail(f"the case did not run: {skip}")
    assert rig.operation
