"""Inputs on which a property once failed: those in fixtures/regressions, and --regressions."""

import json

import pytest

from infercts.harness.cases.rig import CaseFailure
from infercts.harness.session.options import MARKERS
from infercts.harness.session.run import RUN
from infercts.results.records import FailureKind
from infercts.targets import all_targets
from suite.common.properties import properties_in

pytestmark = pytest.mark.unpinned


def pytest_generate_tests(metafunc):
    cases = []
    for name, saved in metafunc.config.stash[RUN].regressions.items():
        subject = saved.property.split("/")[1]
        marks = [getattr(pytest.mark, subject)] if subject in MARKERS else []
        cases.append(pytest.param(saved, id=name, marks=marks))
    metafunc.parametrize("saved", cases)


def test_replay(rig, saved):
    try:
        prop = properties_in(saved.property.partition("::")[0])[saved.property]
    except (ModuleNotFoundError, KeyError):
        raise CaseFailure(
            f"the suite has no property {saved.property}", FailureKind.ERROR
        ) from None
    try:
        given = prop.read(json.dumps(saved.input))
    except ValueError as problem:
        raise CaseFailure(str(problem), FailureKind.ERROR) from None
    rig.seed = saved.seed
    if target := all_targets().get(saved.target):
        rig.target = rig.machine.fit(target)
    prop.check(rig, given)
