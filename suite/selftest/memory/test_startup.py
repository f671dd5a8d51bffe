"""`estimate` and `plan` take flags and files from the places where llama-server takes them."""

import shlex

import gguf
import pytest

from infercts.memory.flags import read_flags, sizing_flags
from infercts.memory.server import server_flags
from infercts.memory.units import MIB
from suite.memory import models
from suite.memory.command_line import infercts, json_of
from suite.memory.models import small_metadata, small_tensors, write_gguf, write_small

pytestmark = pytest.mark.selftest

CELL_MIB = models.BLOCKS * 2 * models.KV_HEADS * models.HEAD * 2 / MIB
REPOSITORY = "example/Small-GGUF"


@pytest.fixture
def small(tmp_path):
    return write_small(tmp_path / "small.gguf")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    folder, commit = tmp_path / "hub" / "models--example--Small-GGUF", "a" * 40
    (snapshot := folder / "snapshots" / commit).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(commit)
    write_small(snapshot / "Small-Q4_K_M.gguf")
    write_small(snapshot / "Small-BF16.gguf", experts=4)
    for name, rows in (("mmproj-F16.gguf", 2048), ("mmproj-Q8_0.gguf", 1024)):
        weights = {"v.blk.0.ffn_up.weight": ((256, rows), gguf.GGMLQuantizationType.F32)}
        write_gguf(snapshot / name, "clip", {}, weights)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    return snapshot


def sizes(found, kind):
    return [buffer["mib"] for buffer in found["buffers"] if buffer["kind"] == kind]


def context_of(*arguments):
    return sum(sizes(json_of("estimate", "--json", *arguments), "kv")) / CELL_MIB


def test_config_files_then_variables_then_flags(small, tmp_path, monkeypatch):
    (tmp_path / "system.ini").write_text("[*]\nctx-size = 1024\ncolor = on\n[other]\nc = 512\n")
    assert context_of(small) == 1024
    (own := tmp_path / "own" / "llama.cpp").mkdir(parents=True)
    (own / "config.ini").write_text("LLAMA_ARG_CTX_SIZE = 2048 ; before any section\n")
    assert context_of(small) == 2048
    assert server_flags(["-np", "1"])[:6] == [
        "--ctx-size",
        "1024",
        "--ctx-size",
        "2048",
        "-np",
        "1",
    ]
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "4096")
    assert context_of(small) == 4096
    assert context_of("--", "LLAMA_ARG_CTX_SIZE=256", "bin/llama-server", "-m", small) == 256
    assert context_of(small, "--", "-c", 8192) == 8192


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ("LLAMA_ARG_N_PARALLEL=2 LLAMA_ARG_UBATCH=64", "-np 2 -ub 64"),
        ("LLAMA_ARG_KV_OFFLOAD=false", "-nkvo"),
        ("LLAMA_ARG_NO_KV_OFFLOAD=0 LLAMA_ARG_KV_OFFLOAD=1", "-nkvo"),
        ("LLAMA_ARG_EMBEDDINGS=0 LLAMA_ARG_PORT=80", ""),
    ],
    ids=["named-otherwise", "false", "negative", "inert"],
)
def test_a_variable_is_its_flag(small, variables, flags):
    command = f"{variables} llama-server"
    found = json_of("estimate", small, "--json", "--", command)
    assert found["buffers"] == json_of("estimate", small, "--json", "--", *flags.split())["buffers"]
    assert found["warnings"] == []


def test_a_wrong_variable_is_named(small, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_PARALLEL", "2")
    assert "reads no variable LLAMA_ARG_PARALLEL" in infercts("estimate", small).err
    assert context_of(small) == 65536
    monkeypatch.setenv("LLAMA_ARG_UBATCH", "many")
    assert "ERROR: LLAMA_ARG_UBATCH: " in infercts("plan", small, "--vram", 8).err


def test_a_plan_holds_under_the_variables_that_it_will_run_with(monkeypatch):
    plain = json_of("plan", "gemma-3-27b", "--vram", 24, "--json")["profiles"]
    for name, value in {"SWA_FULL": "1", "UBATCH": "4096", "CACHE_TYPE_K": "f32"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    plans = json_of("plan", "gemma-3-27b", "--vram", 24, "--json")["profiles"]
    assert plans[0]["ctx"] < plain[0]["ctx"]
    for plan in plans:
        found = json_of("estimate", "--vram", 24, "--json", "--", *shlex.split(plan["command"]))
        assert (found["buffers"], found["fits"]) == (plan["buffers"], True)


@pytest.mark.parametrize(
    "flags", ["--no-mmap", "--mlock", "--draft-max 4", "--ctx-size=512", "-fa", "--spec-type mtp"]
)
def test_a_flag_that_the_server_refuses_is_named(small, flags):
    done = infercts("estimate", small, "--", *flags.split())
    assert done.status == 0
    assert f"refuses {flags.replace('=', ' ').split()[0]}" in done.err


@pytest.mark.parametrize(
    ("model", "flags", "status"),
    [
        ("gpt-oss-20b", "-sm row", 2),
        ("gpt-oss-20b", "-sm row -dev SYCL0", 0),
        ("glm-4.7-flash", "-sm tensor", 2),
        ("gpt-oss-20b", "-sm tensor", 0),
    ],
)
def test_a_split_mode_that_cannot_load_is_refused(model, flags, status):
    done = infercts("estimate", model, "--", *flags.split())
    assert (done.status, "refuses --split-mode" in done.err) == (status, bool(status))


@pytest.mark.parametrize(
    ("arguments", "projector_mib"),
    [
        (REPOSITORY, [1]),
        (f"{REPOSITORY}:bf16", [2]),
        (f"-- -hf {REPOSITORY} -hff Small-BF16.gguf", [2]),
        (f"gpt-oss-20b -- -hf {REPOSITORY}:Q4_K_M", [1]),
        (f"{REPOSITORY} -- --no-mmproj", []),
    ],
    ids=["as-model", "by-quant", "by-file", "beside-a-model", "no-mmproj"],
)
def test_a_repository_brings_its_nearest_projector(snapshot, arguments, projector_mib):
    assert sizes(json_of("estimate", "--json", *arguments.split()), "projector") == projector_mib


def test_a_named_projector_loads_despite_no_mmproj(snapshot):
    flags = "--mmproj", snapshot / "mmproj-F16.gguf", "--no-mmproj"
    assert sizes(json_of("estimate", REPOSITORY, "--json", "--", *flags), "projector") == [2]


def test_a_plan_for_a_repository_names_its_files(snapshot):
    command = json_of("plan", REPOSITORY, "--vram", 8, "--json")["profiles"][0]["command"]
    assert f"-m {snapshot}/Small-Q4_K_M.gguf" in command
    assert f"--mmproj {snapshot}/mmproj-Q8_0.gguf" in command


def test_what_is_not_downloaded_is_named(snapshot, small):
    assert "no F16 model of example/Small-GGUF" in infercts("estimate", f"{REPOSITORY}:F16").err
    assert "not in the download cache" in infercts("estimate", "--", "-hf", "example/other").err
    assert "is not priced" in infercts("estimate", small, "--", "-hf", "example/other").err


def test_a_draft_repositorys_side_file_implies_its_method(snapshot):
    tensors = {name: kind for name, kind in small_tensors().items() if "token_embd" not in name}
    write_gguf(snapshot / "dflash-Small-Q8_0.gguf", "dflash", small_metadata(), tensors)
    found = json_of("estimate", "qwen3.8-27b", "--json", "--", "-hfd", REPOSITORY, "-c", 512)
    assert sizes(found, "rs") == [2394]
    assert "architecture dflash" in found["unverified"][0]


def test_a_fixture_keeps_no_repository_or_peer_and_older_fixtures_still_read():
    flags = "-m /a/b.gguf -hf private/model --rpc 192.0.2.1:1 --shard /a/c.gguf -cram 0"
    assert " ".join(sizing_flags(flags.split())) == "-hf ? --rpc ? --shard ? -cram 0"
    assert "-devd" in read_flags(["-devd", "?"])[1][0]
