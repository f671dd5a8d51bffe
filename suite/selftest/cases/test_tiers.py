"""The `smoke` tier reaches everything, and no tiers.yaml names a case that is gone."""

import pytest

from infercts import protocol
from infercts.protocol import Condition
from infercts.provenance import KIT
from infercts.results.must_pass import read_pin
from suite.common import test_operations, tiers
from suite.common.operation import context_of
from suite.families import OPERATIONS

pytestmark = pytest.mark.selftest


@pytest.mark.parametrize("name", OPERATIONS)
def test_smoke_reaches_every_feature_and_condition(rig_with, name):
    assert test_operations.pytestmark == pytest.mark.smoke
    tests = test_operations.test_condition, test_operations.test_feature
    parameters = [given.values for test in tests for given in test.pytestmark[0].args[1]]
    context, contract = context_of(rig_with("builtin"), name), protocol.OPERATIONS[name]
    cases = [case.settled(context) for operation, case in parameters if operation.name == name]
    assert {condition for case in cases for condition in case.conditions} == set(Condition)
    assert {x for case in cases for x in case.needs.features} >= {
        *contract.features,
        *contract.opt_in,
    }
    assert not any(case.is_large for case in cases)


def test_every_entry_names_a_case():
    pin = read_pin(KIT)
    cases = {case for target in ("", *pin.targets) for case in pin.of(target)}
    listed = [entry for entries in tiers.entries().values() for entry in entries]
    assert [x for x in listed if not any(map(tiers.matching(x).match, cases))] == []


def test_entry_matches_whole_names_only():
    pattern = tiers.matching("a.py::test_b", "c.py::test_d[x-*]")
    ids = "a.py::test_b[1]", "a.py::test_bb", "c.py::test_d[x-1]", "c.py::test_d[y-1]"
    assert [bool(pattern.match(case)) for case in ids] == [True, False, True, False]
