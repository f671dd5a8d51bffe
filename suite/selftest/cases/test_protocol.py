"""Scopes, and the table of serving conditions."""

import msgspec
import pytest

from infercts import Limit, Scope
from infercts.protocol import Condition, Needs
from infercts.protocol.conditions import Traits, possible

pytestmark = pytest.mark.selftest

FLASH = Scope(dtypes=("bfloat16",), sizes={"heads": Limit(most=64, when="sinks")})


def test_limit_applies_only_with_its_feature():
    assert FLASH.leaves_out(Needs(["sinks"], sizes={"heads": 65})) == ["heads 65"]
    assert FLASH.leaves_out(Needs(["sinks"], sizes={"heads": 64})) == []
    assert FLASH.leaves_out(Needs(dtype="float16", sizes={"heads": 65})) == ["dtype float16"]


def test_every_part_of_a_limit_counts():
    limit = Limit(least=4, most=12, multiple_of=2, one_of=(2, 4, 5, 12, 14))
    assert [size for size in range(20) if limit.allows(size)] == [4, 12]


def test_roundings_are_shown_but_do_not_narrow():
    rounds = Scope(roundings=("16-bit-partials",))
    assert (rounds.narrows(), rounds.describe()) == (False, "roundings 16-bit-partials")
    assert (Scope().narrows(), Scope().describe()) == (False, "")
    assert FLASH.narrows()
    assert FLASH.describe() == "heads at most 64 with sinks; dtypes bfloat16"


def test_scope_comes_back_from_json():
    assert msgspec.json.decode(msgspec.json.encode(FLASH), type=Scope) == FLASH


def test_condition_is_off_without_what_it_requires(monkeypatch):
    graph, reuse, poison = Condition.GRAPH, Condition.REUSE, Condition.POISON
    monkeypatch.setattr(reuse, "traits", Traits(default=False, requires=("poison",)))
    assert possible({graph, reuse, poison}, on_gpu=False) == {reuse, poison}
    assert possible({graph, reuse}, on_gpu=True) == {graph}
