"""Workers and whole runs, each on a card of its own. The cards are made up."""

import json
import os
from itertools import pairwise

import pytest
from msgspec.structs import replace

from infercts.harness.workers import placement
from infercts.results.outliers import outliers
from infercts.targets.detect import bindings_of
from suite.selftest.results.made_up import case, result, stack
from suite.selftest.workers.fake_cards import PERF_SECONDS, VARIABLE, gpu

pytestmark = pytest.mark.selftest

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
METADATA = "suite/sconv/test_metadata.py"


@pytest.mark.parametrize(
    ("rocm", "environment", "second"),
    [
        (False, {}, {CUDA: "1"}),
        (False, {CUDA: "6, 2"}, {CUDA: "2"}),
        (False, {CUDA: "GPU-a,GPU-b,-1,0", HIP: "4,5"}, {CUDA: "GPU-b"}),
        (True, {ROCR: "4,5"}, {HIP: "1"}),
        (True, {ROCR: "4,5,6", HIP: "1,2"}, {HIP: "2"}),
        (True, {CUDA: "6,7"}, {HIP: "7", CUDA: "7"}),
        (True, {CUDA: "0,1", HIP: "2,3"}, {HIP: "3", CUDA: "3"}),
    ],
)
def test_binding_stays_among_the_visible_cards(rocm, environment, second):
    assert bindings_of(2, environment, rocm=rocm)[1:] == [second]
    assert bindings_of(1, environment, rocm=rocm) == [{}]
    assert bindings_of(0, environment, rocm=rocm) == []


@pytest.mark.parametrize(
    ("gpus", "seats"),
    [
        ([gpu("a", 3), gpu("b", 1.9), gpu("c", 0.5)], "abaa"),
        ([gpu("a", 0.2), gpu("b", 0.7)], "b"),
        ([gpu("a", 1), gpu("b", 9, model="another")], "a"),
        ([gpu("a", 1), replace(gpu("dead", 0), id="d", free_bytes=None)], "ad"),
    ],
)
def test_card_takes_as_many_workers_as_its_memory_holds(monkeypatch, gpus, seats):
    placed = placement.Placement()
    assert "".join(seat.id for _ in range(9) if (seat := placed.place("", gpus))) == seats
    monkeypatch.setattr(placement, "cores", lambda: 64)
    monkeypatch.setattr(placement, "available_memory", lambda: 2**40)
    assert placement.usual_workers(gpus) == len(seats)


@pytest.mark.slow
def test_workers_are_bound_and_a_perf_case_waits_untimed_for_its_card(
    shell, pytestconfig, tmp_path
):
    cases = [f"{METADATA}::test_metadata[{name}]" for name in ("8x1", "500x1", "1", "4x2")]
    options = ["-p", "suite.selftest.workers.fake_cards"]
    options += ["-n", "4", "--dist=each"]
    limit = f"--case-timeout={1.9 * PERF_SECONDS}"
    paths = [pytestconfig.rootpath / case for case in cases]
    finished = shell("infercts", "check", "--out=out", "--", *paths, *options, limit)

    assert "1 fewer workers start" in finished.stdout
    noted = sorted(map(json.loads, (tmp_path / "noted").read_text().splitlines()))
    assert [card for card, *_ in noted] == ["3"] * 4 + ["5"] * 4
    for (_, _, end, was_perf), (_, start, _, is_perf) in pairwise(noted[:4]):
        assert end <= start or not (was_perf or is_perf)
    assert max(start for _, start, _, is_perf in noted[4:] if is_perf) < noted[3][2]
    recorded = json.loads((tmp_path / "out" / "result.json").read_text())["cases"]
    assert [case["figures"] for case in recorded] == [{"microseconds": 1.5}] * 4


@pytest.mark.slow
def test_each_device_shows_the_odd_one_out(command, monkeypatch, pytestconfig, tmp_path):
    monkeypatch.setattr(
        "infercts.cli.each_device.visible_cards", lambda: ([{VARIABLE: n} for n in "46"], None)
    )
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--assert=plain")
    only = (
        pytestconfig.rootpath / f"{METADATA}::test_metadata[8x1]",
        "-n0",
        "--hypothesis-profile=nightly",
    )
    backend = "--backend=suite.selftest.backends.harmful:WrongOnCard6"

    status, said = command(
        "qualify", "--each-device", "--rehearse", backend, "--out=out", "--", *only
    )

    assert (status, said.count("Odd one out")) == (1, 1), said
    assert f"card-1\n  it alone is nonconformant\n  {METADATA}::test_metadata[8x1]: failed" in said
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("result.json"))]
    assert [result["verdict"] for result in results] == ["rehearsal", "nonconformant"]
    assert results[0]["stack"]["search_seed"] == results[1]["stack"]["search_seed"] is not None
    assert command("verify", "out")[0] == 0


def timed(microseconds, bound_used=0.5, **fields):
    figures = {"microseconds": microseconds, "noise_microseconds": 1}
    return result(case(figures=figures, bound_used=bound_used), **fields)


def test_odd_one_is_held_against_most_cards_of_its_own_model():
    fewer_units = stack()
    fewer_units.device.compute_units = 0
    cards = {
        "slow": timed(120),
        "usual": timed(100),
        "within-noise": timed(105),
        "rough": timed(100, bound_used=0.9),
        "small": timed(100, stack=fewer_units),
        "another-model": timed(300, stack=stack(name="older")),
    }
    assert outliers(cards) == {
        "slow": ["a: 120.0 µs, where others take 100.0"],
        "rough": ["a: 90% of its bound, where others use 50%"],
        "small": ["0 compute units, where others have 1"],
    }


def test_failure_on_every_card_or_a_cancelled_job_makes_none_odd():
    cut_short = {name: result(case(name), problems=["stopped"]) for name in ("passed", "not-run")}
    assert outliers(cut_short) == {}
    assert outliers({card: result(case("failed")) for card in "abc"}) == {}
