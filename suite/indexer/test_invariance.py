"""Results depend on a row's queries and keys, and on nothing about how they are arranged.

The numbers are such that fp32 is exact in any order, so results must be identical. Selections are
compared by their scores, since ties may be broken in any way; and a consumer's not at all in a row
where its source had a tie to break.
"""

import pytest
from msgspec import Struct

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.harness.cases.explore import explore
from infercts.harness.cases.rig import CaseFailure
from suite.drawing import PLAIN
from suite.indexer.case import LOGITS, IndexerCase, draw_arrangement, draw_case
from suite.indexer.step import check_indexer
from suite.naming import named

pytestmark = pytest.mark.indexer

BASE = IndexerCase(requests=((2, 140), (1, 70), (11, 75)), pattern="exact", k=8, pool=4)
each_operation = named("layers", {"logits": LOGITS, "layers": (("source", 1), ("consumer", 1))})


class Pair(Struct, frozen=True):
    first: IndexerCase
    second: IndexerCase  # the same leading requests


def check_same(rig, pair):
    first, second = (
        check_indexer(rig, case, numbers=pair.first.seed) for case in (pair.first, pair.second)
    )
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        rows, columns = map(min, one.shape, other.shape)
        one, other = (x[:rows, :columns] + 0 for x in (one, other))  # zeros get one sign
        comparable = ~(one.isnan() | other.isnan())
        try:
            assert_identical(f"layer {number}", *(x.where(comparable, 0) for x in (one, other)))
        except Mismatch as difference:
            raise CaseFailure(f"{pair.first}\nand {pair.second}\n{difference}") from None


@each_operation
@pytest.mark.parametrize(
    ("one", "other"),
    [
        pytest.param(
            {"layout": "natural"}, {"layout": "preshuffled"}, id="layout", marks=pytest.mark.cdna4
        ),
        pytest.param({"block": 64}, {"block": 128}, id="page-size"),
        pytest.param({"off": PLAIN}, {"seed": 1}, id="page-placement"),
        pytest.param({"splits": 1}, {"splits": 3}, id="schedule"),
        pytest.param({}, {"chunk_starts": (3, 4, 9)}, id="chunking"),
        pytest.param({}, {"requests": BASE.requests[:1]}, id="neighbouring-rows"),
    ],
)
def test_result_does_not_depend_on(rig, layers, one, other):
    check_same(rig, Pair(BASE.but(layers=layers, **one), BASE.but(layers=layers, **other)))


@named("layers", {"given": (("consumer", 1),), "from-a-source": (("source", 2), ("consumer", 2))})
def test_gather_equals_masked_dense(rig, layers):
    case = BASE.but(layers=layers)
    check_same(rig, Pair(case.but(gather=True), case.but(gather=False)))


@named("operation", {"logits": "indexer_logits", "layers": "indexer_layer"})
def test_any_two_arrangements_agree(rig, operation):
    scope, layouts = rig.scope(operation), [None, "natural"]

    def draw(choose):
        case = draw_case(choose, scope, selects=operation == "indexer_layer", layouts=layouts)
        case = case.but(pattern="exact", requests=case.requests[:2])
        kept = case.requests[: choose([2, 1])]
        return Pair(case, case.but(requests=kept, **draw_arrangement(choose, scope, layouts)))

    explore(rig, Pair, draw, lambda pair: check_same(rig, pair))
