"""Inputs on which a property once failed: those in fixtures/regressions, and --regressions."""

import dataclasses
import json

import pytest

from infercts.harness.cases.rig import CaseFailure
from infercts.harness.session.options import MARKERS
from infercts.harness.session.run import RUN
from infercts.results.records import Outcome
from suite.regressions.properties import find_property

pytestmark = pytest.mark.unpinned


def pytest_generate_tests(metafunc):
    cases = []
    for name, saved in metafunc.config.stash[RUN].regressions.items():
        subject = saved.property.split("/")[1]
        marks = [getattr(pytest.mark, subject)] if subject in MARKERS else []
        cases.append(pytest.param(saved, id=name, marks=marks))
    metafunc.parametrize("saved", cases)


def test_replay(rig, saved):
    if not (prop := find_property(saved.property)):
        raise CaseFailure(f"the suite has no property {saved.property}")
    rig.run, rig.seed = dataclasses.replace(rig.run, example=json.dumps(saved.input)), saved.seed
    if target := rig.run.targets.get(saved.target):
        rig.target = rig.run.machine.fit(target)
    try:
        prop(rig)
    except pytest.skip.Exception as skipped:
        if rig.skipped_as is Outcome.NOT_RUN:  # a damaged file must not pass for a skip
            raise CaseFailure(skipped.msg) from None
        raise
    finally:
        replayed, rig.rerun_options = rig.rerun_options, []
    if not replayed:
        raise CaseFailure(f"{saved.property} is no property, so it took no input")
