"""`qualify`'s launches on the card, with a script that stands in for llama-server."""

import json
import os
import shlex
from types import SimpleNamespace

import pytest

from infercts.cli.card_memory import add_card_memory
from infercts.cli.launch import Ending
from infercts.harness.card_memory import launches
from infercts.results import summary
from infercts.results.card_memory import LOGS
from infercts.results.files import RESULT, write_result
from infercts.results.reading import read_result
from infercts.results.verify import file_faults, verdict_faults
from suite.memory.recordings import RECORDINGS, replayed
from suite.selftest.results import made_up

pytestmark = pytest.mark.selftest

CPU = RECORDINGS / "cpu"
CARD = made_up.stack("gfx950", name="AMD Instinct MI355X").device


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It prints a CPU launch's log, with its caches and compute buffer moved to `device`."""

    def install(device="ROCm0", described="(AMD Radeon Graphics)", edit="", before=""):
        (script := tmp_path / "bin" / "llama-server").parent.mkdir(exist_ok=True)
        moved = f"s/CPU \\(KV\\|RS\\|compute\\)/{device} \\1/; {edit}"
        script.write_text(f"""#!/bin/sh
            {before}
            case "$*" in
              *-fa\\ off*) log=llama4-b9222 ;;
              *gemma4*) log=gemma4-experts-quantized ;;
              *qwen3next*) log=qwen3next-defaults ;;
              *) log=llama-defaults ;;
            esac
            echo "load: using device {device} {described} - 1000 MiB free"
            tail -n +2 {shlex.quote(str(CPU))}/$log.log | sed '{moved}'
        """)
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
        return str(script)

    return install


def first_launch(script, folder, card=CARD):
    return next(launches.launches(script, folder / "logs", card))


def test_buffers_on_the_card_are_compared(server, tmp_path):
    agreeing = {it.kind: it for it in first_launch(server(), tmp_path).buffers}["kv"]
    assert (agreeing.logged_mib, agreeing.estimated_mib, agreeing.agrees) == (64, 64, True)
    larger = server(edit="s/KV buffer size = *64.00/KV buffer size = 64.10/")
    launch = first_launch(larger, tmp_path / "again")
    assert launch.outcome == "differs"
    assert not {it.kind: it for it in launch.buffers}["kv"].agrees


@pytest.mark.parametrize(
    ("device", "described", "pci", "counts"),
    [
        ("CPU", "", None, False),
        ("CUDA0", "(NVIDIA H100)", None, False),
        ("Vulkan0", "(Intel Graphics)", None, False),
        ("Vulkan0", "(AMD Instinct MI355X (RADV GFX950))", None, True),
        ("ROCm0", "(AMD Instinct MI355X) (0000:05:00.0)", "0000:15:00", False),
        ("ROCm0", "(AMD Instinct MI355X) (0000:15:00.0)", "0000:15:00", True),
    ],
    ids=["cpu", "other-vendor", "integrated", "vulkan", "its-twin", "itself"],
)
def test_only_this_cards_buffers_count(device, described, pci, counts, server, tmp_path):
    card = made_up.stack("gfx950", name=CARD.name).device
    card.pci = pci
    assert bool(first_launch(server(device, described), tmp_path, card).buffers) == counts


def test_a_server_that_hangs_is_tried_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(launches, "SECONDS", 0.2)
    (launch,) = launches.launches(server(before="exec sleep 60"), tmp_path / "logs", CARD)
    assert (launch.outcome, "still loading" in launch.reason) == ("failed", True)


class Finished(SimpleNamespace):
    """Stands in for the process that ran the cases."""

    __hash__ = object.__hash__


@pytest.fixture
def qualified(tmp_path):
    """Adds the launches to a conformant result, and checks that it still is one."""

    def run(caught=()):
        result = made_up.result(made_up.case())
        result.stack.device.arch, result.stack.device.name = "sm_90", "H100"
        write_result(result, out := tmp_path / "out")
        job, ending = SimpleNamespace(folder=out, variables={}), Ending(result, 0, [])
        add_card_memory({Finished(job=job, has_bad_input=False): ending}, list(caught))
        kept = read_result(out / RESULT)
        assert (ending.status, kept.headline) == (0, "conformant")
        assert [*file_faults(out / RESULT), *verdict_faults(kept)] == []
        said = kept.card_memory.summary
        assert said in summary.closing(ending.result)
        assert said.rpartition("'")[2] in (out / "report.html").read_text()
        return kept.card_memory

    return run


def test_the_logs_are_kept_in_the_result_as_fixtures(qualified, server, tmp_path):
    server("CUDA0")
    memory = qualified()
    assert memory.tested
    assert len(memory.launches) == 4
    (replay,) = replayed(tmp_path / "out" / LOGS / "recurrent.yaml")
    assert {"kv", "rs"} <= {row.kind for row in replay.rows}
    assert f"{LOGS}/recurrent.log" in (tmp_path / "out" / "SHA256SUMS").read_text()


@pytest.mark.parametrize(
    ("device", "before", "why"),
    [
        ("CPU", "", "put no buffer on this card"),
        ("CPU", "echo 'invalid value for main_gpu: 0 (available devices: 0)'; exit", "sees no GPU"),
        ("CUDA0", "kill -SEGV $$", "no complete load"),
        ("CUDA0", "kill -KILL $PPID; exit", "the launches crashed"),
    ],
    ids=["on-the-cpu", "cpu-build", "server-crashes", "launcher-dies"],
)
def test_the_result_says_when_the_card_was_not_tested(device, before, why, qualified, server):
    server(device, before=before)
    memory = qualified()
    assert not memory.tested
    assert "memory use was not tested" in memory.summary
    assert why in memory.summary


def test_no_server_and_an_interruption_are_named(qualified, server, monkeypatch):
    server(before="exec sleep 60")
    assert "interrupted" in qualified(caught=[2]).summary
    monkeypatch.setenv("PATH", os.devnull)
    assert "not on the PATH" in qualified().summary


@pytest.mark.slow
def test_qualify_launches_once_and_a_merge_keeps_the_logs(server, shell, tmp_path):
    server("CPU")
    for shard in "12":
        options = "--target=sm120", "--rehearse", f"--shard={shard}/2", f"--out=shards/{shard}"
        done = shell("infercts", "qualify", *options, "--", "suite/sconv/test_metadata.py", "-n0")
        assert done.returncode == 0, done.stdout + done.stderr
        assert ("memory use was not tested" in done.stdout) == (shard == "1")
    shell("infercts", "merge", "shards", "--out=out")
    memory = json.loads((tmp_path / "out" / RESULT).read_text())["card_memory"]
    assert memory["files"] == sorted(path.name for path in (tmp_path / "out" / LOGS).iterdir())
