"""Workloads check their results, and a slowdown fails while an unchanged kernel passes."""

import dataclasses
import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
import torch

from infercts.cli.timing import Gate, time_backends
from infercts.errors import InputError
from infercts.harness.cases.machine import Machine
from infercts.harness.cases.rig import CaseFailure
from infercts.harness.session.run import RUN
from infercts.models.shapes import Attention as Layer
from infercts.models.shapes import Convolution as Stream
from infercts.models.shapes import Indexer, Shapes
from infercts.results import speed_table
from infercts.results.journal import Finished, Planned
from infercts.results.records import Selection
from infercts.results.speed import read_records
from infercts.targets import target_named
from infercts.targets.detect import Card
from suite.attention import perf as attention
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.workloads import Work
from suite.families import OPERATIONS
from suite.indexer import perf as indexer
from suite.naming import named
from suite.perf import ceilings, limits
from suite.perf import test_speed as perf
from suite.perf.timing import time_launches
from suite.sconv import perf as sconv
from suite.selftest.results import made_up

pytestmark = pytest.mark.selftest

_MIXED = AttentionCase(requests=((1, 70), (5, 33)), heads=(4, 2), head_size=128)


@named(
    "kind",
    {
        "attention": ("paged_attention", attention.workload(_MIXED)),
        "attention-features": (
            "paged_attention",
            attention.workload(_MIXED.but(fp8=True, window=9, sinks=True, softcap=3.0)),
        ),
        "logits": ("indexer_logits", indexer.scoring(2, 2, 130)),
        "layer": ("indexer_layer", indexer.scoring(1, 9, 130, k=8)),
        "logits-fp8": ("indexer_logits", indexer.scoring(2, 2, 130, cache="fp8")),
        "q-quantize-fp8": ("indexer_q_quantize", indexer.q_quantize(32, "fp8", "first-halves")),
        "topk": ("topk", indexer.topk(4, 300, 8)),
        "quantize": ("mxfp4_quantize", indexer.quantize(64)),
        "k-store": ("indexer_k_store", indexer.k_store(256)),
        "q-quantize": ("indexer_q_quantize", indexer.q_quantize(32)),
        "sconv": ("sconv", sconv.convolution_workload(2, 3, heads=2, width=32)),
        "metadata": ("sconv_seq_metadata", sconv.metadata_workload(1, 3)),
    },
)
def test_right_backend_passes_and_an_idle_one_fails(rig_with, kind):
    rig, (name, workload) = rig_with("torch"), kind
    perf.test_result(rig, OPERATIONS[name], workload)
    rig.backend = SimpleNamespace(**{name: lambda *_, **__: None})
    with pytest.raises(CaseFailure, match=r"not finite|differ|must come|out of bounds"):
        perf.test_result(rig, OPERATIONS[name], workload)


@pytest.mark.parametrize("name", ["sconv", "sconv_seq_metadata"])
def test_each_timed_launch_has_inputs_of_its_own(rig_with, monkeypatch, name):
    rig, operation, outputs = rig_with("torch"), OPERATIONS[name], []
    rig.backend = SimpleNamespace(**{name: lambda *arguments: outputs.append(arguments[3])})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    launches = perf.warm_launches(rig, operation, next(iter(operation.workloads.values())))
    assert len({out.data_ptr() for out in outputs}) == len(launches) > 1


@pytest.mark.parametrize(
    ("target", "operands", "microseconds"),
    [("sm90", "bf16", 9), ("sm90", "fp8", 5), ("sm90", "fp4", 9), ("cdna4", "fp4", 3)],
)
def test_floor_has_the_rate_of_the_unit_that_does_the_work(
    monkeypatch, target, operands, microseconds
):
    monkeypatch.setattr(ceilings, "_launch_and_read", lambda: (1, 3))
    monkeypatch.setattr(ceilings, "_teraflops", lambda dtype: 1000 / dtype.itemsize)
    figures = ceilings.ceilings(target_named(target), Work(1, 4 * 10**9, operands))
    assert figures["floor_microseconds"] == microseconds


def test_work_counts_only_keys_that_are_seen():
    case = AttentionCase(requests=((2, 100),), heads=(4, 2), head_size=(192, 128), window=10)
    cache, q_and_out = 11 * 2 * 320 * 2, 2 * 4 * 320 * 2
    assert attention.workload(case).work[:2] == (cache + q_and_out, 20 * 4 * 320 * 2)


def test_model_gets_workloads_of_its_own():
    model = Shapes(
        max_len=8192,
        attention=(Layer(heads=(8, 2), head_size=(64, 64)),),
        convolutions=(Stream(heads=2, width=64, taps=3),),
        indexer=Indexer(heads=32, head_size=128, k=512, ratios=(2,)),
    )
    found = dict(x for op in OPERATIONS.values() for x in op.workloads_of_model(model))
    assert list(found) == [
        *("attention-full-1x8192", "attention-full-32x4096"),
        *("sconv-2x64-64x1", "sconv-2x64-1x8192", "layer-ratio2-4x4096"),
    ]
    assert found["attention-full-1x8192"].work[0] == (8192 * 2 + 8) * 128 * 2


@pytest.mark.parametrize(
    ("took", "noise", "must_reach", "objection"),
    [
        (105, 0, 0.5, None),
        (109, 4, None, None),
        (109, 1, None, "9% slower than its record"),
        (115, 50, None, "15% slower than its record"),
        (100, 0, 0.7, "60% of the floor; it must reach 70%"),
    ],
)
def test_limits(took, noise, must_reach, objection):
    figures = {"microseconds": took, "noise_microseconds": noise, "floor_microseconds": 60}
    found = limits.objection(figures, {"microseconds": 100}, must_reach)
    assert objection in found if objection else found is None


@pytest.mark.parametrize(
    ("description", "target", "share"),
    [
        ("NVIDIA H100 80GB HBM3", "sm90", 0.6),
        ("NVIDIA H200", "sm90", 0.5),
        ("Other", "sm120", None),
    ],
)
def test_a_cards_own_share_comes_before_its_targets(description, target, share):
    card = SimpleNamespace(description=description, name=target)
    assert limits.share_on(card, {"sm90": 0.6, "H200": 0.5}) == share


@pytest.mark.parametrize(("took", "fails"), [(1.04, False), (1.7, True)])
def test_time_of_under_two_launches_is_held_to_no_record(took, fails):
    figures = {"microseconds": took, "noise_microseconds": 0, "floor_microseconds": 0.82}
    figures["launch_microseconds"] = 0.82
    assert bool(limits.objection(figures, {"microseconds": 0.7}, None)) == fails


def timed(microseconds, workload="one", group="first"):
    figures = {"microseconds": microseconds, "noise_microseconds": 1, "floor_microseconds": 30}
    return made_up.case(
        id=f"a.py::test_speed[{workload}]", group=group, figures=figures | {"in_a_graph": 1}
    )


def test_baseline_serves_its_own_backend_and_card(tmp_path):
    result = made_up.result(timed(40), made_up.case())
    (tmp_path / "result.json").write_bytes(msgspec.json.encode(result))
    (records,) = read_records(tmp_path, tmp_path, result.stack.backend).values()
    assert {case: x["microseconds"] for case, x in records.items()} == {result.cases[0].id: 40}
    with pytest.raises(InputError, match="no time of the backend other"):
        read_records(tmp_path, tmp_path, "other")


@pytest.mark.parametrize(("named", "is_held"), [((), True), (("sm90",), True), (("cdna4",), False)])
def test_record_does_not_bind_a_rehearsal_on_its_card(pytestconfig, named, is_held):
    machine, record = Machine(Card(target_named("sm90"), 2**36)), {"microseconds": 40}
    run, records = pytestconfig.stash[RUN], {machine.card_name: {"case": record}}
    files = msgspec.structs.replace(run.files, speed_records=records, timed_cases={"case"})
    run = dataclasses.replace(run, machine=machine, selection=Selection(targets=named), files=files)
    assert run.is_held_to_record("case") == is_held
    assert run.speed_record("case") == (record if is_held else None)


def run_of(backend, *cases):
    return made_up.result(*cases, stack=made_up.stack(backend=backend))


def test_first_backend_is_compared_with_each_workloads_fastest_peer():
    lacks = made_up.case("out-of-scope", "a.py::test_speed[one]")
    wrong = made_up.case("failed", "a.py::test_result[two]", reason="off by one")
    results = [
        run_of("own", timed(40), timed(60, "two"), timed(30, "three"), timed(60, "four", "next")),
        run_of("slow", timed(160), timed(30, "two")),
        run_of("quick", lacks, wrong, timed(1, "two")),
    ]
    lines = [" ".join(line.replace("|", "").split()) for line in speed_table.as_lines(results)]
    assert [line for line in lines[1:] if line and "---" not in line] == [
        "first Floor own Of the floor slow quick Ratio",
        "one 30.0 40.0 ± 1.0 75% 160.0 ± 1.0 - 4.00",
        "two 30.0 60.0 ± 1.0 50% 30.0 ± 1.0 WRONG 0.50",
        "three 30.0 30.0 ± 1.0 100% - - -",
        "next Floor own Of the floor",
        "four 30.0 60.0 ± 1.0 50%",
        "Group Of the floor Compared Mean ratio Worst ratio Fastest peers",
        "first 72% 2 of 3 1.41 0.50 slow",
        "next 50% 0 of 1 - - -",
        *lines[-3:-1],
        "quick: off by one",
    ]
    record = speed_table.as_record(results)
    assert record["runs"][1]["workloads"][0]["microseconds"] == 160
    assert [row["ratio"] for row in record["groups"][0]["workloads"]] == [4, 0.5, None]


def test_timing_waits_until_every_backend_has_built_or_ended(tmp_path):
    gate = Gate(path := tmp_path / "ready", ["quick", "slow", "dead"])
    check, timing = (made_up.case("not-run", f"a.py::test_{x}[one]") for x in ("result", "speed"))
    for process in "quick", "slow":
        gate.hear(process, Planned([check, timing], False))
    gate.hear("quick", Finished(check))
    gate.leave("dead")
    assert not path.exists()
    gate.hear("slow", Finished(check))
    assert path.exists()


def test_runs_that_share_a_folder_measure_the_card_once(monkeypatch, tmp_path):
    floors = []
    for launch in 1, 2:
        monkeypatch.setattr(ceilings, "_launch_and_read", lambda launch=launch: (launch, 3))
        monkeypatch.setattr(ceilings, "_teraflops", lambda _: 1000)
        floors.append(ceilings.ceilings(target_named("sm90"), Work(0), tmp_path))
    assert [figures["floor_microseconds"] for figures in floors] == [1, 1]


def test_workload_that_had_no_room_is_named():
    skipped = made_up.case("skipped", "a.py::test_speed[large]", reason="no room")
    result = made_up.result(timed(40), skipped)
    assert speed_table.left_undone(result) == ["large did not run: no room"]
    assert speed_table.as_lines([result])[-1].endswith("large did not run: no room")


@pytest.mark.slow
def test_mistyped_option_leaves_the_baseline_in_place(tmp_path):
    (tmp_path / "result.json").write_text("earlier")
    with pytest.raises(InputError, match="--no-such-option"):
        time_backends(["torch"], ["--no-such-option"], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_bench_times_nothing_without_a_gpu(shell):
    finished = shell("infercts", "bench", "--json")
    said, _, printed = finished.stdout.partition("nothing is timed.\n")
    assert (finished.returncode, json.loads(printed)["runs"]) == (10, [])
    assert "no GPU" in said


@pytest.mark.slow
def test_bench_times_backends_in_turn_once_all_are_ready(shell, monkeypatch, tmp_path):
    monkeypatch.setenv("INFERCTS_DOUBLE", "rtx5080")
    backends = [f"--backend={name}" for name in ("torch", "infercts.backends.plain", "no_such")]
    plugins = [f"-psuite.selftest.workers.{name}" for name in ("machines", "fake_timing")]
    finished = shell("infercts", "bench", *backends, "--", *plugins, "-k", "metadata and x1")
    assert "| sconv_seq_metadata |          25% |   2 of 2 |       1.50 |" in finished.stdout
    assert (finished.returncode, "no_such cannot run" in finished.stdout) == (2, True)
    noted = list(map(json.loads, (tmp_path / "noted").read_text().splitlines()))
    assert noted[8:] == ["timed", "ceilings", "ended", *["timed", "ended"] * 3]


@pytest.mark.silicon
@pytest.mark.perf
def test_unchanged_kernel_passes_ten_times_and_a_slower_one_fails(rig_with):
    rig, record = rig_with("builtin"), None

    def run():
        perf.measure(rig, ATTENTION, ATTENTION.workloads["attention-8x8K"], record)

    run()
    record = dict(rig.figures)
    for _ in range(10):
        run()

    real, cycles = rig.backend, 10**5
    pause = time_launches([lambda: torch.cuda._sleep(cycles)] * 8).microseconds
    cycles = int(cycles * 0.15 * record["microseconds"] / pause)

    def slower(*arguments):
        real.paged_attention(*arguments)
        torch.cuda._sleep(cycles)

    rig.backend = SimpleNamespace(paged_attention=slower, plan_attention=real.plan_attention)
    with pytest.raises(CaseFailure, match=r"slower than its record|of the floor") as failure:
        run()
    print(failure.value)


def heat():
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    for _ in range(40):
        square @ square.T


def leave_memory_cached():
    torch.empty(6 * 2**30, dtype=torch.uint8, device="cuda")


@pytest.mark.silicon
@pytest.mark.perf
@pytest.mark.parametrize("disturb", [heat, leave_memory_cached])
@pytest.mark.parametrize("name", ["topk-512-of-128x4K", "attention-8x8K"])
def test_time_does_not_depend_on_the_work_before_it(rig_with, name, disturb):
    (operation,) = (x for x in OPERATIONS.values() if name in x.workloads)
    launches = perf.warm_launches(rig_with("builtin"), operation, operation.workloads[name])
    at_rest = time_launches(launches).microseconds
    disturb()
    assert time_launches(launches).microseconds == pytest.approx(at_rest, rel=0.03)


_TIMES_OF_A_NEW_PROCESS = """
import torch
from suite.perf.timing import time_launches

launches = [torch.ones(1, device="cuda").neg_] * 32
launches[0]()
print(*(time_launches(launches).microseconds for _ in range(6)))
"""


@pytest.mark.silicon
@pytest.mark.perf
def test_time_does_not_depend_on_earlier_timings_or_other_processes(rig, pytestconfig):
    launches = [torch.ones(1, device="cuda").neg_] * 32
    launches[0]()
    before = time_launches(launches).microseconds
    command = sys.executable, "-c", _TIMES_OF_A_NEW_PROCESS
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert time_launches(launches).microseconds == pytest.approx(before, rel=0.05)
    first, *later = map(float, printed.split())  # of another tensor, so not comparable with ours
    assert later == pytest.approx([first] * 5, rel=0.05)
