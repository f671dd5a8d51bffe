"""Results depend on a row's queries and keys, and on nothing about how they are arranged.

The numbers are such that fp32 is exact in any order, so results must be identical. Selections are
compared by their scores, since ties may be broken in any way; and a consumer's not at all in a row
where its source had a tie to break.
"""

from functools import partial

import pytest
from msgspec import Struct

from infercts.harness.cases.checks import Mismatch, assert_identical
from infercts.harness.cases.explore import Property
from infercts.harness.cases.rig import CaseFailure
from suite.common.case import PLAIN
from suite.common.operation import Scenario, check
from suite.common.properties import property_test
from suite.indexer.case import LOGITS_ALONE, TWO_LEVELS, IndexerCase, draw_arrangement
from suite.indexer.operations import LAYER, LOGITS
from suite.indexer.problem import Problem
from suite.indexer.step import IndexerStep
from suite.naming import named

pytestmark = pytest.mark.indexer

BASE = IndexerCase(requests=((2, 140), (1, 70), (11, 75)), pattern="exact", k=8, pool=4)
each_operation = named("layers", {"logits": LOGITS_ALONE, "layers": TWO_LEVELS})


class Pair(Struct, frozen=True, forbid_unknown_fields=True):
    first: IndexerCase
    second: IndexerCase  # the same leading requests


def outcome_of(rig, case, seed):
    """Each layer's logits or selected scores, on the numbers of this seed and not the case's."""
    outcome = []

    def problem(case, _, context):
        return Problem(case, rig.seed + seed, context)

    def steps(*arguments):
        yield (step := IndexerStep(*arguments))
        outcome[:] = step.outcome

    check(rig, Scenario(name=case.operation, problem=problem, steps=steps), case)
    return outcome


def check_same(rig, pair):
    first, second = (outcome_of(rig, case, pair.first.seed) for case in (pair.first, pair.second))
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


def draw_pair(operation, rig, choose):
    scope, layouts = rig.scope(operation.name), [None, "natural"]
    case = operation.drawn(rig, choose, layouts=layouts)
    case = case.but(pattern="exact", requests=case.requests[:2])
    kept = case.requests[: choose([2, 1])]
    return Pair(case, case.but(requests=kept, **draw_arrangement(choose, scope, layouts)))


test_any_two_arrangements_agree = property_test(
    {
        "logits": Property(Pair, partial(draw_pair, LOGITS), check_same),
        "layers": Property(Pair, partial(draw_pair, LAYER), check_same),
    }
)
