"""Every feature with each way in which a step can be large.

Kernels take other paths for large steps, and such a path may leave a feature out.
"""

import pytest

from suite.attention.case import AttentionCase as Case
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = [
    pytest.mark.attention,
    named(
        "case",
        {
            "context": Case(requests=((1, 67_000),), heads=(8, 1)),
            "verify": Case(requests=((3, 17_000),), heads=(4, 1)),
            "prefill": Case(requests=((600, 2500),), heads=(2, 1)),
            "requests": Case(requests=tuple((1, 60 - n * 37 % 59) for n in range(270))),
            "heads": Case(requests=((1, 300), (2, 70)), heads=(128, 8)),
            "pages": Case(requests=((1, 3100), (2, 1025)), heads=(4, 1), page_size=1024),
            # The first request owns the shared pages, so its window must start first.
            "shared-prefix": Case(requests=((1, 520), (1, 600), (3, 530)), shared_prefix=512),
        },
    ),
]


def test_window(rig, case):
    longest = max(keys for _, keys in case.requests)
    check(rig, ATTENTION, case.but(window=longest // 2 + 3), large=True)


def test_other_features(rig, case):
    """Together, to save time: as many of them as the backend and the target have."""
    without = rig.scope("paged_attention").without
    case = case.but(
        fp8="fp8-cache" not in without and rig.target.fp8 is not None,
        softcap=None if "softcap" in without else 40.0,
        sinks="sinks" not in without,
    )
    check(rig, ATTENTION, case, large=True)
