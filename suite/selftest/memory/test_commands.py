"""`infercts estimate`, `plan`, `explain` and `ingest`, as a user meets them."""

import json
import shlex
import shutil

import pytest

from infercts.memory.logs.fixtures import read_fixture
from infercts.memory.planning import cards
from infercts.memory.units import GIB, MIB
from suite.memory.command_line import infercts, json_of
from suite.memory.models import small_metadata, small_tensors, write_gguf, write_restored
from suite.memory.recordings import H100

pytestmark = pytest.mark.selftest

FLASH_NEXT, OUT_OF_MEMORY = "qwen3.8-flash-next", H100 / "qwen3.8-flash-next-01.log"
ITS_FLAGS = read_fixture(OUT_OF_MEMORY).loads[0].args


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_restored(tmp_path_factory.mktemp("models") / "my $gemma; 27b.gguf", "gemma-3-27b")


@pytest.fixture
def quiet_log(tmp_path):
    errors = [line for line in OUT_OF_MEMORY.read_text().splitlines(True) if " E " in line]
    (path := tmp_path / "quiet.log").write_text("".join(errors))
    return path


def test_estimate_and_ingest_print_the_same_buffers(gemma):
    (load,) = json_of("ingest", H100 / "gemma-3-27b-00.log", "--json")
    estimated = json_of("estimate", gemma, "--json", "--", *load["args"])
    assert estimated["buffers"] == load["buffers"]
    on_card = sum(buffer["mib"] for buffer in load["buffers"] if buffer["buffer"] == "CUDA0")
    price = estimated["device_mib"]["CUDA0"]
    assert price == pytest.approx(on_card + estimated["overhead_mib"], abs=0.05)


def test_estimate_says_what_it_assumes_and_what_it_leaves_out(gemma):
    plain = infercts("estimate", gemma, "--", "llama-server", "-c", 4096, "--temp", 0)
    assert (plain.status, plain.err) == (0, "")
    assert "one CUDA card, and --fit on, with room for the launch as it stands" in plain.out
    assert "Unverified" not in plain.out
    doubtful = infercts("estimate", gemma, "--", "-ts", "1,1", "--lora", "a.gguf")
    assert "WARNING: --lora" in doubtful.err
    assert "Unverified: several cards" in doubtful.out


def test_a_name_in_a_header_cannot_steer_the_terminal(tmp_path):
    model = write_gguf(tmp_path / "a.gguf", "x\x1b[2J", small_metadata(), small_tensors())
    shown = infercts("estimate", model).out
    assert "x?[2J" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("card", ["--vram=20", "--card=rtx5090", "--card=dgx-spark"])
def test_a_planned_command_given_to_estimate_has_the_plans_price(gemma, card):
    planned = json_of("plan", gemma, card, "--json")
    assert [plan["key"] for plan in planned["profiles"]] == ["quality", "balanced", "speed"]
    shown = infercts("plan", gemma, card).out
    for plan in planned["profiles"]:
        _, _, file, *flags = shlex.split(plan["command"])
        estimated = json_of("estimate", file, "--json", "--", *flags)
        price = estimated["device_mib"]["CUDA0"] + estimated["host_mib"] * planned["unified"]
        assert price == pytest.approx(plan["price_mib"], abs=0.02)
        assert plan["price_mib"] <= planned["vram_mib"]
        assert "--fit off" in plan["command"]
        assert plan["command"] in shown


def test_a_catalog_plan_can_be_estimated_before_any_download():
    plan = json_of("plan", FLASH_NEXT, "--card", "H100", "--json")["profiles"][0]
    _, _, file, *flags = shlex.split(plan["command"])
    assert json_of("estimate", file, "--json", "--", *flags)["buffers"] == plan["buffers"]


def test_where_nothing_fits_the_advice_works(gemma):
    refused = infercts("plan", gemma, "--vram", 12)
    assert refused.status == 1
    assert "short by" in refused.out
    options = [line.split()[-2:] for line in refused.out.splitlines() if ": --" in line]
    assert [option for option, _ in options] == ["--vram", "--ram"]
    for option in options:
        assert infercts("plan", gemma, "--vram", 12, *option).status == 0


@pytest.mark.parametrize(("answer", "unified"), [("A Card, 20000", False), ("GB10, [N/A]", True)])
def test_plan_detects_the_card(answer, unified, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cards, "_meminfo", lambda key: 100 * GIB)
    planned = json_of("plan", "gpt-oss-20b", "--json")
    assert (planned["card"], planned["unified"]) == (answer.partition(",")[0], unified)
    assert planned["vram_mib"] == (80 * GIB / MIB if unified else 20000)


def test_of_amd_cards_the_largest_is_planned_for(tmp_path):
    for name, total, used in (("card0", 512, 1), ("card1", 16000, 1000)):
        (device := tmp_path / name / "device").mkdir(parents=True)
        (device / "mem_info_vram_total").write_text(f"{total * MIB}\n")
        (device / "mem_info_vram_used").write_text(f"{used * MIB}\n")
    card = cards._amd_card(tmp_path)
    assert (card.usable, card.device) == (15000 * MIB, "ROCm0")


def test_explain_names_the_buffer_and_the_shortfall():
    shown = infercts("explain", OUT_OF_MEMORY).out
    assert "CUDA0: the draft context's compute buffer, of 5053.94 MiB" in shown
    assert "short by 748 MiB" in shown


@pytest.mark.parametrize("card", [[], ["--card", "h100"]], ids=["no-card", "h100"])
def test_explain_cures_a_launch_from_a_quiet_log(quiet_log, card):
    shown = infercts("explain", quiet_log, FLASH_NEXT, *card, "--", *ITS_FLAGS).out
    assert ("at most" in shown) == (not card)
    assert "\n1. -np 1: " in shown
    commands = [line for line in shown.splitlines() if line.startswith("   llama-server")]
    assert len(commands) == 3
    for command in commands:
        _, _, file, *flags = shlex.split(command)
        assert json_of("estimate", file, "--json", "--", *flags)["device_mib"]["CUDA0"] < 81079


def test_explain_takes_the_flags_from_the_log():
    assert "\n1. -np 1: " in infercts("explain", OUT_OF_MEMORY, FLASH_NEXT).out


def test_explain_notices_another_launchs_flags():
    assert "no such buffer" in infercts("explain", OUT_OF_MEMORY, FLASH_NEXT, "--", "-c", 512).err


@pytest.mark.parametrize(
    ("log", "words"),
    [("gemma-3-27b-00", "the model loaded"), ("llama-3.1-8b-17", "requires flash_attn")],
)
def test_explain_says_when_memory_was_not_the_cause(log, words):
    assert words in infercts("explain", H100 / f"{log}.log").out


def test_ingest_writes_a_fixture_and_never_over_another(tmp_path):
    out = tmp_path / "new" / "mine.yaml"
    assert infercts("ingest", OUT_OF_MEMORY, "--source", "a: b # c", "--out", out).status == 0
    fixture = read_fixture(out)
    assert fixture.provenance.source == "a: b # c"
    assert fixture.loads == read_fixture(OUT_OF_MEMORY).loads
    again = infercts("ingest", H100 / "gemma-3-27b-00.log", "--out", out)
    assert (again.status, read_fixture(out)) == (2, fixture)


def test_a_name_survives_an_ascii_terminal(shell, tmp_path):
    text = OUT_OF_MEMORY.read_text().replace("= qwen3.8-flash-next\n", "= Ünï\n")
    (tmp_path / "a.log").write_text(text, encoding="utf-8")
    done = shell("infercts", "ingest", "a.log", "--json", PYTHONIOENCODING="ascii")
    assert json.loads(done.stdout)[0]["model"]["name"] == "Ünï"


def test_a_folder_of_logs_and_fixtures_becomes_cases(shell, tmp_path, pytestconfig):
    (folder := tmp_path / "mine").mkdir()
    log = shutil.copy(H100 / "gemma-3-27b-00.log", folder / "raw.log")
    clean = infercts("ingest", log).out
    changes = {
        "typed": ("-c, '32768'", "-c, 32k"),
        "wrong-cache": ("mib: 2560.0", "mib: 2560.1"),
        "wrong-compute": ("mib: 191.52", "mib: 1491.52"),
        "wrong-cache-of-an-unknown-model": ("mib: 2560.0", "mib: 2561.0"),
        "malformed": ("kind: kv", "kind: cache"),
    }
    for name, (old, new) in changes.items():
        assert old in clean
        text = clean.replace("file: gemma", "file: other") if "unknown" in name else clean
        (folder / f"{name}.yaml").write_text(text.replace(old, new))
    cases = pytestconfig.rootpath / "suite/memory/test_recorded.py"
    options = "-p", "no:cacheprovider", "-k", "mine/", "-rA", f"--allocator-logs={folder}"
    shown = shell("pytest", cases, *options).stdout
    assert "4 failed, 2 passed" in shown
    passed = [line for line in shown.splitlines() if line.startswith("PASSED")]
    assert [line.partition("[")[2] for line in passed] == ["mine/raw.log]", "mine/typed.yaml]"]
    assert "kv buffers on CUDA0: 4432.10 MiB logged, 4432.00 estimated" in shown


def test_a_folder_with_no_logs_is_a_usage_error(shell, tmp_path, pytestconfig):
    cases = pytestconfig.rootpath / "suite/memory/test_recorded.py"
    done = shell("pytest", cases, "-p", "no:cacheprovider", f"--allocator-logs={tmp_path}")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "it holds no .yaml fixture" in done.stdout
