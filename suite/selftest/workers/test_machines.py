"""Detection, placement, naming and the verdict on machines that we do not have."""

import os
import sys

import pytest
from msgspec.structs import replace

from infercts.harness.cases import machine, resources
from infercts.harness.workers import placement
from infercts.results.files import write_result
from infercts.results.outliers import outliers
from infercts.results.speed import read_records
from infercts.targets import target_named
from infercts.targets.detect import VISIBILITY_VARIABLES, count_cards, detect_card
from suite.selftest.results.made_up import case, result, stack
from suite.selftest.workers.machines import GIB, MACHINES, VARIABLE

pytestmark = pytest.mark.selftest


@pytest.fixture
def become(monkeypatch):
    def install(name):
        for variable in VISIBILITY_VARIABLES:
            monkeypatch.delenv(variable, raising=False)
        MACHINES[name].install(monkeypatch)
        monkeypatch.setitem(sys.modules, "triton.runtime", None)  # it would ask the real card
        monkeypatch.setattr(placement, "this_machine", lambda: machine.Machine(detect_card()))
        return MACHINES[name]

    return install


@pytest.mark.parametrize("name", MACHINES)
def test_card_is_detected_with_its_targets_limits(become, name):
    double = become(name)
    found, described = detect_card().target, target_named(double.target)
    assert (found.name, found.fp8) == (double.target, described.fp8)
    assert (found.shared_memory_bytes, found.compute_units) == (
        described.shared_memory_bytes,
        double.units,
    )
    assert found.description


@pytest.mark.parametrize(
    ("name", "doubt"),
    [
        ("mi355x", None),
        ("mi355x-rocm-7", "the runtime sees 8 cards, and amdsmi counts 0"),
        ("mi355x-cpx", "the runtime sees 64 cards, and amdsmi counts 8"),
    ],
)
def test_cards_are_counted_by_the_runtime_and_each_is_bound_alone(become, monkeypatch, name, doubt):
    double = become(name)
    cards, said = count_cards()
    assert (len(cards), said) == (double.cards, doubt)
    for number, variables in enumerate(cards):
        with monkeypatch.context() as worker:
            for variable, value in variables.items():
                worker.setenv(variable, value)
            assert double.visible() == [number]


@pytest.mark.parametrize(
    ("name", "workers"),
    [("mi355x", 32), ("mi355x-cpx", 256), ("mi300x", 4), ("rtx5080", 4), ("gb10", 16)],
)
def test_workers_leave_room_for_the_largest_case(become, name, workers):
    double = become(name)
    gpus = placement.visible_gpus()
    assert (len({gpu.id for gpu in gpus}), placement.usual_workers(gpus)) == (double.cards, workers)
    bookable = gpus[0].bookable_bytes(workers // double.cards)
    assert placement.LARGEST_CASE_BYTES <= bookable < double.memory_gib * GIB
    if double.is_integrated:  # the processes live in the same pool
        assert bookable + workers * 4 * GIB < (double.host_gib - 20) * GIB


def test_container_limits_cores_and_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(256))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert resources.cores() == 256
    (tmp_path / "cpu.max").write_text("750000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (resources.cores(), resources.available_memory()) == (8, 1000)


def test_cards_of_one_name_are_told_apart_by_size(become, tmp_path):
    def timed(name, microseconds):
        become(name)
        card, own = detect_card(), stack()
        sizes = {"compute_units": card.target.compute_units, "memory_bytes": card.memory_bytes}
        own.device = replace(own.device, name=card.target.description, arch="gfx950", **sizes)
        assert own.device.model == card.model
        return result(case(figures={"microseconds": microseconds}), stack=own)

    results = {"a": timed("mi355x", 10), "b": timed("mi355x", 10), "c": timed("mi355x-cpx", 80)}
    for name, own in results.items():
        write_result(own, tmp_path / name)
    records = read_records(tmp_path, tmp_path, "b")
    assert sorted(times["a"]["microseconds"] for times in records.values()) == [10, 80]
    assert [said.split()[1] for said in outliers(results)["c"]] == ["compute", "memory"]


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("0", "0")])
def test_rocm_starts_no_core_dump_unless_asked(become, monkeypatch, before, after):
    become("mi355x")
    monkeypatch.setattr(
        os, "environ", {} if before is None else {"HSA_DISABLE_COREDUMP_ON_EXCEPTION": before}
    )
    assert machine.this_machine.__wrapped__().card
    assert os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] == after


@pytest.mark.slow
@pytest.mark.parametrize("name", MACHINES)
def test_double_runs_to_a_verdict_and_never_yields_silicon_evidence(qualify, name):
    double = MACHINES[name]
    only = "suite/sconv/test_metadata.py::test_metadata[8x1]", "--without=graph", "-n1"
    plugin = "-p", "suite.selftest.workers.machines"
    options = "--backend=torch", f"--target={double.target}"
    finished, stored = qualify(*options, "--", *only, *plugin, **{VARIABLE: name})
    (ran,), device = stored["cases"], stored["stack"]["device"]
    assert (ran["outcome"], ran["evidence"]) == ("passed", "cpu"), finished.stdout
    assert (finished.returncode, device["compute_units"]) == (10, double.units)
    assert f"1 ran on another device than {device['arch']}" in stored["claims"][0]["reasons"]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "status"), [("builtin", 2), ("torch", 0)])
def test_old_triton_is_refused_only_where_it_is_needed(qualify, tmp_path, backend, status):
    (tmp_path / "old_triton.py").write_text(
        "import os; os.environ['TRITON_INTERPRET'] = '1'\n"
        "import triton; triton.__version__ = '3.5.1+rocm'"
    )
    only = "suite/sconv/test_metadata.py::test_metadata[8x1]", "-n0", "-p", "old_triton"
    finished, _ = qualify(f"--backend={backend}", "--", *only)
    assert finished.returncode == status
    assert ("need Triton 3.6 or later, and this is 3.5.1+rocm" in finished.stdout) == bool(status)
