"""The writers and a layer together select nearly the entries that exact arithmetic would."""

import pytest

from suite.common.operation import check, context_of
from suite.indexer.case import DENSE, IndexerCase
from suite.indexer.pipeline import PIPELINE, WRITERS
from suite.indexer.pool import usual_layout
from suite.naming import named

pytestmark = pytest.mark.indexer


@pytest.mark.parametrize("block", [128, 64])
@pytest.mark.parametrize("ratio", [1, 2])
@named(
    "sizes",
    {
        "decode": (
            tuple((1, end) for end in (3000, 2600, 1900, 3500, 1200, 2200, 3900, 1600)),
            tuple((1, end) for end in (30, 26, 41, 135, 25, 22, 39, 70)),
        ),
        "prefill": (((300, 1500), (200, 900), (250, 2000)), ((9, 60), (5, 36), (7, 135))),
    },
)
def test_recall(rig, sizes, ratio, block):
    layout = usual_layout(context_of(rig, PIPELINE.name), *map(rig.scope, WRITERS))
    full, small = (
        IndexerCase(requests=requests, layers=DENSE, block=block, layout=layout).at_ratio(ratio)
        for requests in sizes
    )
    check(rig, PIPELINE, full, large=True, smaller=small.but(k=8))
