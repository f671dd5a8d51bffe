"""Every kind of step with every class of head size and every feature, at serving sizes.

Kernels switch tiles and code paths on these, so a fault may live in a single combination.
"""

import pytest

from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = [
    pytest.mark.attention,
    named(
        "step",
        {
            "decode": Case(requests=((1, 400), (1, 77)), heads=(16, 8)),
            "verify": Case(requests=((5, 390), (2, 70)), heads=(64, 2)),
            "prefill": Case(requests=((530, 600), (1, 20)), heads=(4, 2)),
        },
    ),
]

FEATURES = {
    "window": {"window": 150},
    "softcap": {"softcap": 8.0},
    "sinks": {"sinks": True},
    "fp8": {"fp8": True},
}
SCORED = {"pattern": "noise", "window": 150, "softcap": 8.0, "sinks": True}


@named("fields", {"bare": {}, "scored": SCORED, "fp8": {"pattern": "noise", "fp8": True}})
@named(
    "head_size",
    {str(size): size for size in (64, 72, 80, 96, 256, 512)}
    | {"192-128": (192, 128), "576-512": (576, 512)},
)
def test_head_size(rig, step, head_size, fields):
    check(rig, ATTENTION, step.but(head_size=head_size, **fields), large=True)


@named("fields", {"bare": {}, **FEATURES})
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_feature(rig, step, dtype, fields):
    check(rig, ATTENTION, step.but(dtype=dtype, pattern="noise", **fields), large=True)
