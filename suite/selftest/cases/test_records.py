"""Every operation of the protocol has a whole record, and each part of it works."""

import random

import msgspec
import pytest

from infercts import Limit, Scope, protocol
from infercts.models import read_model
from infercts.provenance import KIT
from infercts.results.must_pass import read_pin
from infercts.results.records import Outcome
from suite.attention.operations import ATTENTION
from suite.common.crossings import array_of, composed
from suite.common.operation import check, context_of
from suite.common.properties import properties_in
from suite.families import OPERATIONS
from suite.faults.fault import catalogues
from suite.naming import named
from suite.selftest.models.configs import SMALL, write_config

pytestmark = pytest.mark.selftest

each_operation = named("operation", OPERATIONS)


@pytest.fixture(autouse=True)
def _no_case_is_skipped(monkeypatch, request):
    if "skips" not in request.node.name:
        monkeypatch.setattr(pytest, "skip", pytest.fail)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [write_config(folder / name, **fields) for name, fields in SMALL.items()]
    return [read_model(path, kv_dtype="fp8", max_len="200", page_size=64) for path in paths]


def test_every_operation_has_a_record_and_every_family_faults():
    assert OPERATIONS.keys() == protocol.OPERATIONS.keys()
    assert all(catalogues()[subject].faults for subject in protocol.FAMILIES)


@each_operation
def test_record_lacks_nothing(operation):
    assert all(
        [operation.axes, operation.compile_shapes, operation.workloads, operation.unit_tests]
    )
    cases = [*operation.compile_shapes.values(), *operation.unit_tests]
    cases += [workload.case for workload in operation.workloads.values()]
    assert {type(case) for case in cases} == {type(operation.typical)}


@each_operation
def test_operation_has_a_property_and_seeded_cases_beside_it(operation):
    folder = KIT / "suite" / protocol.SUBJECT_OF[operation.name]
    paths = [str(path.relative_to(KIT)) for path in folder.glob("test_*.py")]
    (path,) = (x for x in paths if operation.drawn in [p.draw for p in properties_in(x).values()])
    assert any(case.startswith(f"{path}::test_seeded[") for case in read_pin(KIT).of(""))


@each_operation
def test_model_cases_pass(rig_with, models, operation):
    rig = rig_with("torch")
    for case in dict.fromkeys(case for model in models for _, case in operation.of_model(model)):
        check(rig, operation, case)
    assert operation.name in rig.backend.called


@each_operation
def test_case_names_its_features_and_sizes(rig_with, operation):
    contract, context = protocol.OPERATIONS[operation.name], context_of(rig_with("torch"), "")
    assert operation.typical.settled(context).needs.sizes.keys() >= {*contract.sizes}
    for feature in contract.features + contract.opt_in:
        assert feature in operation.with_feature(feature).settled(context).needs.features


@pytest.mark.slow
@each_operation
def test_classes_of_all_axes_combine(rig_with, operation):
    """A sample of the crossings at full size, which the interpreter cannot run."""
    rig, array = rig_with("torch"), array_of(operation)
    for row in random.Random(0).sample(list(array.rows), min(20, len(array.rows))):
        case = composed(operation, array.traits(row))
        if not operation.fits(case, context_of(rig, operation.name)):  # it is another target's
            continue
        assert msgspec.convert(msgspec.to_builtins(case), type(case)) == case
        check(rig, operation, case)
    assert operation.name in rig.backend.called


def test_drawn_cases_keep_to_a_limit_and_another_skips(rig_with):
    rig = rig_with("torch")
    rig.setup.backend.scopes[ATTENTION.name] = Scope(sizes={"heads": Limit(most=4)})
    choose = random.Random(0).choice
    assert {ATTENTION.drawn(rig, choose).heads[0] for _ in range(30)} == {1, 2, 3, 4}
    with pytest.raises(pytest.skip.Exception, match="leaves out heads 6"):
        check(rig, ATTENTION, ATTENTION.typical)
    assert (rig.operation, rig.skipped_as) == (ATTENTION.name, Outcome.OUT_OF_SCOPE)


def test_opt_in_feature_skips_a_backend_that_says_nothing_of_it(rig_with):
    rig, chunked = rig_with("torch"), ATTENTION.with_feature("chunk")
    rig.setup.backend.scopes[ATTENTION.name] = Scope()
    with pytest.raises(pytest.skip.Exception, match="does not opt in to chunk"):
        check(rig, ATTENTION, chunked)
    assert rig.skipped_as is Outcome.NOT_APPLICABLE
    rig.setup.backend.scopes[ATTENTION.name] = Scope(opt_in=("chunk",))
    check(rig, ATTENTION, chunked)
    assert rig.bound_used > 0
