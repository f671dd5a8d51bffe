"""Exploring for a time, and replaying what that found."""

import dataclasses
import itertools
import random
from unittest.mock import patch

import msgspec
import pytest

from infercts.errors import InputError
from infercts.harness.cases.explore import Property, explore
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import FAMILIES
from infercts.provenance import KIT
from infercts.results.records import Example
from infercts.results.regressions import Regression, read_regressions, saved
from infercts.yaml_files import read_yaml
from suite.common.properties import properties_in
from suite.regressions import test_regressions as regressions
from suite.selftest.results.made_up import case, stack

pytestmark = pytest.mark.selftest

FAULTY = "suite.selftest.backends.faulty"


class Number(msgspec.Struct, frozen=True):
    value: int


def inputs_tried(rig, **changes):
    tried = []
    rig.setup = dataclasses.replace(rig.setup, **{"example": None, "time_budget": None} | changes)
    explore(
        rig,
        Property(
            Number, lambda _, choose: Number(choose(range(10**9))), lambda _, x: tried.append(x)
        ),
    )
    return tried


def test_search_seed_decides_the_inputs(rig):
    first, other, again = (inputs_tried(rig, search_seed=seed) for seed in (1, 2, 1))
    assert first == again != other


def test_budget_and_not_a_count_ends_the_search(rig):
    ticks = iter(range(10**6))  # a clock that load cannot hurry
    with patch("infercts.harness.cases.explore.time", monotonic=lambda: next(ticks)):
        tried = inputs_tried(rig, time_budget=200)
    assert 90 < len(tried) == rig.figures["examples"] < 110


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("sconv-padding-left-unwritten", "LeavesPadding"),
        ("sconv-history-inherited", "InheritsHistory"),
        ("attention-window-one-too-wide", "WindowTooWide"),
    ],
)
def test_regression_catches_the_fault_that_it_came_from(rig_with, name, backend):
    with pytest.raises(CaseFailure, match=r"The (worst|first) is"):
        regressions.test_replay(rig_with(f"{FAULTY}:{backend}"), read_regressions(KIT, [])[name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"property": "suite/sconv/test_metadata.py::test_gone"}, "has no property"),
        (
            {"property": "suite/sconv/test_metadata.py::test_later_starts_are_ignored"},
            "no property",
        ),
        ({"input": {"lengths": "many"}}, r"at `\$.lengths`"),
        ({"input": {"lengths": [1], "paddding": 1}}, "unknown field `paddding`"),
    ],
)
def test_damaged_regression_fails(rig_with, change, cause):
    damaged = msgspec.structs.replace(
        read_regressions(KIT, [])["sconv-padding-left-unwritten"], **change
    )
    with pytest.raises(CaseFailure, match=cause):
        regressions.test_replay(rig_with("suite.selftest.backends.right:Right"), damaged)


def test_file_can_name_only_a_case_of_the_suite(tmp_path):
    text = (KIT / "fixtures/regressions/sconv-padding-left-unwritten.yaml").read_text()
    (tmp_path / "r.yaml").write_text(text.replace("suite/sconv/test_metadata.py", "os.py"))
    with pytest.raises(InputError, match=r"r\.yaml: .* at `\$.property`"):
        read_regressions(KIT, [tmp_path])


@pytest.mark.parametrize("subject", FAMILIES)
def test_every_propertys_inputs_come_back_from_a_file_unchanged(rig_with, tmp_path, subject):
    rig, paths = rig_with("torch"), (KIT / "suite" / subject).glob("test_*.py")
    found = [pair for path in paths for pair in properties_in(str(path.relative_to(KIT))).items()]
    assert found
    for (name, prop), seed in itertools.product(found, range(5)):
        drawn = prop.draw(rig, random.Random(seed).choice)
        example = Example(seed=seed, target="sm90", input=msgspec.to_builtins(drawn))
        (tmp_path / "r.yaml").write_text(saved(case("failed", name, example=example), stack())[1])
        read = read_yaml(tmp_path / "r.yaml", Regression)
        assert (read.property, prop.read(msgspec.json.encode(read.input))) == (name, drawn)
