"""Unmapped edges, endurance and a card's health, as far as they can be shown without a GPU."""

import itertools
import json
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
import torch

from infercts.backends import plain
from infercts.harness.cases import graphs, health
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.endurance import assert_no_growth
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.machine import Machine
from infercts.harness.cases.rig import CaseFailure
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Redraw
from infercts.protocol import Condition
from infercts.protocol.conditions import DEFAULT_CONDITIONS, possible
from infercts.results.records import Device, Health
from infercts.targets import target_named
from infercts.targets.detect import Card
from suite.common.endurance import endurance_of, shapes_of
from suite.common.operation import check, context_of
from suite.families import OPERATIONS
from suite.naming import named

pytestmark = pytest.mark.selftest

each_operation = named("operation", OPERATIONS)
AT_EDGES = frozenset({Condition.UNMAPPED_EDGES})
EDGE_CASE = "suite/common/test_operations.py::test_condition[topk-unmapped-edges]"
OVERREADING = "--backend=suite.selftest.backends.overreading"


@pytest.mark.parametrize("turn", [0, 1])
def test_tensors_and_workspaces_touch_their_edge(rig, turn):
    stage = Stage(possible(DEFAULT_CONDITIONS | AT_EDGES, on_gpu=False), rig.device, 0, turn)
    tensors = stage.input("x", torch.ones(5, 7), far=True), stage.workspace()([3], torch.int32)
    for tensor in tensors:
        gap = tensor.data_ptr() if turn else -(tensor.data_ptr() + tensor.nbytes)
        assert tensor.is_contiguous()
        assert (tensor.data_ptr() % 16, gap % 4096) == (0, 0 if turn else -tensor.nbytes % 16)
    assert list(stage.open_edges()) == ["x", "workspace 0 [3]"]


@pytest.mark.slow
def test_dead_worker_names_the_tensor(shell):
    finished = shell("infercts", "check", OVERREADING, "--", "-n1", f"--case={EDGE_CASE}")
    assert finished.returncode == 1
    assert "It reads or writes past the end of lengths, where" in finished.stdout


@pytest.mark.slow
def test_dead_pytest_names_the_tensor(shell, pytestconfig):
    root = pytestconfig.rootpath
    finished = shell("pytest", EDGE_CASE, OVERREADING, cwd=root, STRAY_READ="before")
    assert finished.returncode < 0
    assert "unmapped memory before the start of lengths" in finished.stdout


@pytest.mark.parametrize(("name", "has"), [("sm90", True), ("sm120", True), ("cdna4", False)])
def test_late_writer_needs_dependent_launch(name, has):
    machine = Machine(Card(target_named(name), 2**34))
    assert (machine.lacks(Condition.LATE_WRITER) is None) == has
    assert machine.lacks(Condition.SIDE_STREAM) is None


@each_operation
def test_redrawn_contents_pass_on_the_first_stage(rig_with, operation):
    """So whatever a launch takes from the host is drawn with `Draws.python`."""
    rig = rig_with("torch")
    context = context_of(rig, operation.name)
    for case in shapes_of(rig, operation):
        steps = operation.steps_of(case.settled(context), rig.seed, context)
        stage = Stage(rig.applicable(operation.name, case.conditions), rig.device, 0)
        step, redraw = next(iter(steps(stage))), Redraw(stage, steps, 1)
        redraw.copy_to(stage)
        returned = step.launch(step.plan())
        redraw.check({name: buffer.rows for name, buffer in stage.buffers.items()}, returned)
        # A backend may hold a packed copy of the experts' weights, so those are drawn only once.
        packed = stage.constants if operation.name == "experts" else ()
        for name, buffer in stage.buffers.items():
            if buffer.tensor.is_floating_point() and name not in {*stage.writable, *packed}:
                assert buffer.changes()[0] is not None, name


@pytest.mark.parametrize("lost", [1, 2, 3, 4, 6])
def test_each_replay_with_an_answer_is_checked(rig_with, monkeypatch, lost):
    """The second and third are on new values, and the fifth on the contents that were captured."""
    rig, operation, replays = rig_with("torch"), OPERATIONS["sconv"], itertools.count(1)

    def captured(work):
        return SimpleNamespace(replay=lambda: next(replays) == lost or work()), None

    monkeypatch.setattr(graphs, "captured", captured)
    monkeypatch.setattr(graphs, "host_waits_forbidden", nullcontext)
    context = context_of(rig, operation.name)
    steps = operation.steps_of(operation.typical.settled(context), rig.seed, context)
    stage = Stage(DEFAULT_CONDITIONS - {Condition.HUGE_OFFSETS}, rig.device, 0)
    (step,), redraws = steps(stage), [Redraw(stage, steps, draw) for draw in (1, 2)]
    with pytest.raises(Mismatch, match=f"That was replay {lost} of the graph"):
        list(graphs.replayed(stage, step, redraws))


def endure(rig, name, function=None):
    operation = OPERATIONS[name]
    if function:
        rig.backend = IsolatedBackend(SimpleNamespace(**{name: function}))
    with endurance_of(rig, operation) as endurance:
        check(rig, operation, shapes_of(rig, operation)[0], run=partial(endurance.for_launches, 16))
    return rig.figures


@pytest.fixture
def host_checks(monkeypatch):
    """Makes batches of 8 launches, and lists the results that come to the host."""
    monkeypatch.setattr("infercts.harness.cases.endurance._BATCH_LAUNCHES_ON_CPU", 8)
    monkeypatch.setattr("infercts.harness.cases.endurance.BATCH_LAUNCHES", 8)
    seen, right = [], Redraw.check
    monkeypatch.setattr(Redraw, "check", lambda *given: seen.append(1) or right(*given))
    return seen


@each_operation
def test_equal_results_stay_on_the_device(rig_with, host_checks, operation):
    assert endure(rig_with("torch"), operation.name) == {
        "launches": 40,
        "from_graphs": 0,
        "wrong": 0,
    }
    assert len(host_checks) == 2


@each_operation
def test_one_lost_launch_fails(rig_with, host_checks, operation):
    calls, right = itertools.count(-1), getattr(plain, operation.name)

    def lossy(*arguments):
        return None if next(calls) == 30 else right(*arguments)

    with pytest.raises(CaseFailure, match=r"That was launch 30 \(plain\)"):
        endure(rig_with("torch"), operation.name, lossy)


def shuffling_topk(logits, lengths, out):
    plain.topk(logits, lengths, out)
    for row in out:
        count = int((row >= 0).sum())
        row[:count] = row[:count][torch.randperm(count)]


def test_any_order_of_indices_stays_on_the_device(rig_with, host_checks):
    endure(rig_with("torch"), "topk", shuffling_topk)
    assert len(host_checks) == 2


def wavering_attention(wrong_call=None):
    calls = itertools.count(-1)

    def attention(q, k_cache, v_cache, out, *others):
        """It rounds either way."""
        exact = torch.zeros(out.shape, device=out.device)
        plain.paged_attention(q, k_cache, v_cache, exact, *others)
        out.copy_(exact * (1 + 2**-12 * torch.randn_like(exact)))
        out[0, 0, :1] += next(calls) == wrong_call

    return attention


def test_varying_results_are_judged_by_their_bound(rig_with, host_checks):
    endure(rig_with("torch"), "paged_attention", wavering_attention())
    assert len(host_checks) == 2 + 5 * 4  # the extremes of each draw in each batch
    with pytest.raises(CaseFailure, match="That was launch 21 "):
        endure(rig_with("torch"), "paged_attention", wavering_attention(21))


def test_output_that_is_returned_is_judged_too(rig_with, host_checks):
    calls = itertools.count(-1)

    def allocating(x, weight, state, out, *others):
        plain.sconv(x, weight, state, own := x.new_empty(x.shape), *others)
        return own + (next(calls) == 33)

    with pytest.raises(CaseFailure, match="That was launch 33 "):
        endure(rig_with("torch"), "sconv", allocating)


def test_only_steady_growth_is_a_leak():
    def readings(*counts):
        return [{"torch": 7, "the driver": count} for count in counts]

    assert_no_growth(readings(0, 0, 9, 9, 9), 100)
    assert_no_growth(readings(9, 10, 11, 12, 0), 100)
    with pytest.raises(Mismatch, match="by 6 bytes in 100 launches, as the driver counts"):
        assert_no_growth(readings(0, 2, 2, 4, 6), 100)


def test_health_keeps_what_the_library_offers(monkeypatch):
    counts = {(0, 0): 3, (1, 0): 0}
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID={"GPU-made-up": "card"}.__getitem__,
        nvmlDeviceGetTotalEccErrors=lambda _, *kind: counts[kind],
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda _: 0x21,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    sizes = {"compute_units": 1, "memory_bytes": 1, "driver": "", "runtime": ""}
    device = Device(name="", arch="sm_90", id="made-up", **sizes)
    before, counts[0, 0] = health.readings(device), 1003
    assert before == {
        "corrected memory errors": 3,
        "uncorrected memory errors": 0,
        "throttling": "heat",
    }
    changes = Health(card="", before=before, after=health.readings(device)).changes()
    assert changes == ["1,000 corrected memory errors", "throttling at the end (heat)"]
    assert health.readings(msgspec.structs.replace(device, id="another")) == {}


@pytest.mark.slow
def test_soak_rehearsal(shell, tmp_path):
    options = "--rehearse", "--backend=torch", "--minutes=0.01", "--", "-k", "topk"
    finished = shell("infercts", "soak", *options)
    assert finished.returncode == 0, finished.stdout
    cases = json.loads((tmp_path / "infercts-soak" / "result.json").read_text())["cases"]
    assert [case["figures"]["launches"] >= 40 for case in cases] == [True, True]
    assert shell("infercts", "soak", "--minutes=0.01").returncode == 10
