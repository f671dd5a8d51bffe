"""`infercts estimate` on presets, llama-swap files and Compose files."""

import json

import pytest

from infercts.memory.units import MIB
from suite.memory import models
from suite.memory.command_line import infercts, json_of
from suite.memory.models import write_small
from suite.naming import named

pytestmark = pytest.mark.selftest

CELL_MIB = models.BLOCKS * 2 * models.KV_HEADS * models.HEAD * 2 / MIB
PRESETS = """\
version = 1

[*]
ctx-size = 1024
cpu-moe = true
no-kv-offload = false

[one]
model = dense.gguf
c = 2048; a section's value wins
kv-offload = off

[two]
LLAMA_ARG_MODEL = experts.gguf
cmoe = false
load-on-startup = true

[three]
m = experts.gguf
"""
SWAP = """\
macros:
  server: >
    /opt/llama-server-b1 --port ${PORT}
  size: 1024
  usual: ${server} -m ${env.MODELS}/dense.gguf -c ${size}
shared: &shared
  cmd: |
    # ${undefined} in a comment
    ${usual} \\
      --alias "${MODEL_ID} model"
models:
  a: {<<: *shared, macros: {size: 4096}}
  b: {<<: *shared, macros: {size: 2048}}
  c: *shared
  d:
    <<: *shared
    env: [CUDA_VISIBLE_DEVICES=1, LLAMA_ARG_CACHE_TYPE_K=f32, LLAMA_ARG_CACHE_TYPE_V=f32]
  speech: {cmd: whisper-server -m speech.bin}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a file beside two models, in a folder that is not the working one."""
    write_small(tmp_path / "dense.gguf")
    write_small(tmp_path / "experts.gguf", experts=4)
    monkeypatch.setenv("MODELS", str(tmp_path))

    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def contexts(found):
    return {
        name: sum(b["mib"] for b in model["buffers"] if b["kind"] == "kv") / CELL_MIB
        for name, model in found["models"].items()
    }


def buffers(*arguments):
    return json_of("estimate", "--json", *arguments)["buffers"]


def test_each_section_is_priced_as_its_flags(config, tmp_path):
    found = json_of("estimate", config("presets.ini", PRESETS), "--json")
    expected = {
        "one": buffers(tmp_path / "dense.gguf", "--", "-c", 2048, "-nkvo"),
        "two": buffers(tmp_path / "experts.gguf", "--", "-c", 1024),
        "three": buffers(tmp_path / "experts.gguf", "--", "-c", 1024, "-cmoe"),
    }
    assert {name: model["buffers"] for name, model in found["models"].items()} == expected
    (together,) = found["together"]
    each = [model["device_mib"]["CUDA0"] for model in found["models"].values()]
    assert together["device_mib"]["CUDA0"] == pytest.approx(sum(each), abs=0.02)


def test_a_preset_saved_on_windows_reads_the_same(config):
    saved = config("saved.INI", PRESETS.replace("\n", " \r\n  "), "utf-8-sig")
    assert infercts("estimate", saved) == infercts("estimate", config("presets.ini", PRESETS))


def test_the_routers_flags_win_and_limit_the_models(config):
    flags = "--models-preset", config("presets.ini", PRESETS), "-c", 512, "--models-max", 2
    found = json_of("estimate", "--json", "--", *flags)
    assert set(contexts(found).values()) == {512}
    assert {len(together["models"]) for together in found["together"]} == {2}
    assert found["together"][0]["models"] == ["two", "three"]


def test_a_section_may_name_a_model_of_the_models_folder(config, tmp_path):
    preset = config("presets.ini", "[*]\nc = 512\n[dense]\nc = 1024\n")
    found = json_of("estimate", preset, "--json", "--", "--models-dir", tmp_path)
    assert contexts(found) == {"dense": 1024, "experts": 512}


def test_a_missing_model_leaves_the_others_priced(config):
    done = infercts("estimate", config("a.ini", f"{PRESETS}[gone]\nm = gone.gguf"), "--json")
    found = json.loads(done.out)
    assert (done.status, len(found["models"])) == (2, 3)
    assert "gone.gguf: No such file" in done.err
    assert found["together"][0]["not_priced"] == ["gone"]


def test_macros_anchors_and_variables_of_llama_swap(config):
    found = json_of("estimate", config("swap.yaml", SWAP), "--json")
    assert contexts(found) == {"a": 4096, "b": 2048, "c": 1024, "d": 2 * 1024}
    assert list(found["not_priced"]) == ["speech"]
    heaviest = {tuple(one["models"]): list(one["device_mib"]) for one in found["together"]}
    assert heaviest == {("a",): ["CUDA0"], ("d",): ["CUDA1"]}


TOGETHER = {
    "no-swap": ("groups: {g: {swap: false, members: [b, c]}}", "b c"),
    "not-exclusive": ("groups: {g: {exclusive: false, members: [b, c]}}", "a b"),
    "persistent": ("groups: {g: {persistent: true, swap: false, members: [b, c]}}", "a b c"),
    "under-routing": (
        "routing: {router: {settings: {groups: {g: {swap: false, members: [a, c]}}}}}",
        "a c",
    ),
    "matrix": ("matrix: {vars: {x: c}, sets: {s: a | b, t: (+s) & x | b}}", "a c"),
}


@named("case", TOGETHER)
def test_which_models_llama_swap_keeps_together(config, case):
    rules, expected = case
    found = json_of("estimate", config("swap.yaml", SWAP + rules), "--json")
    assert found["together"][0]["models"] == expected.split()


def test_a_sum_is_held_against_the_cards(config):
    path = config("swap.yaml", SWAP + "groups: {g: {swap: false, members: [a, b, d]}}")
    found = json_of("estimate", path, "--vram", "1,2", "--json")
    (together,) = found["together"]
    assert together["spare_mib"]["CUDA0"] < 0 < together["spare_mib"]["CUDA1"]
    assert "Does not fit CUDA0 (1,024 MiB)" in infercts("estimate", path, "--vram", "1,2").out


def test_no_room_is_promised_where_a_model_or_its_card_is_unknown(config):
    def together(text):
        return json_of("estimate", config("swap.yaml", text), "--vram", "8,8", "--json")["together"]

    assert "fits" not in together(SWAP + "groups: {g: {swap: false, members: [a, speech]}}")[0]
    by_uuid = together(SWAP.replace("DEVICES=1", "DEVICES=GPU-aa"))[-1]
    assert (list(by_uuid["device_mib"]), "fits" in by_uuid) == (["GPU-aa"], False)


def test_a_container_has_its_own_paths_and_variables(config, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "2")
    run = (
        f"docker run --rm --name llama-server -v {tmp_path}:/m:ro -e LLAMA_ARG_MODEL=/m/dense.gguf"
    )
    swap = config("swap.yaml", f"models: {{a: {{cmd: '{run} example/llama.cpp:server -np 1'}}}}")
    assert contexts(json_of("estimate", swap, "--json")) == {"a": 65536}


def test_compose_services_and_the_models_of_a_router_among_them(config):
    config("presets.ini", "[one]\nm = /m/dense.gguf\nc = 512\n[two]\nm = /m/dense.gguf\nc = 256")
    config(".env", "SIZE=2048 # tokens")
    services = """\
x-server: &server {image: "example/llama.cpp:server-cuda", volumes: [".:/m"]}
services:
  chat: {<<: *server, command: "-m /m/dense.gguf -c ${SIZE:-1} -np ${SLOTS:-1}"}
  router:
    <<: *server
    environment: {LLAMA_ARG_MODELS_PRESET: /m/presets.ini, LLAMA_ARG_MODELS_MAX: 1}
  page: {image: example/web, command: [serve, --port, 80]}
"""
    found = json_of("estimate", config("compose.yml", services), "--json")
    assert contexts(found) == {"chat": 2048, "router/one": 512, "router/two": 256}
    assert [one["models"] for one in found["together"]] == [["chat", "router/one"]]
    assert found["warnings"] == []


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
DOUBLING = ", ".join(f"m{n}: '${{m{n + 1}}}${{m{n + 1}}}${{m{n + 1}}}'" for n in range(15))
BAD = {
    "unknown-key": ("a.ini", "[one]\nctx-sze = 1", "'ctx-sze' in [one] (did you mean 'ctx-size'?)"),
    "no-equals": ("a.ini", "[one]\n\nswa-full", "line 3"),
    "no-sections": ("a.ini", "", "no model"),
    "foreign": ("a.yaml", "name: x", "neither"),
    "undefined-macro": ("a.yaml", "models: {a: {cmd: '${x}'}}", "model a: the macro ${x}"),
    "circular-macro": ("a.yaml", "macros: {x: '${x}'}\nmodels: {a: {cmd: '${x}'}}", "themselves"),
    "growing-macro": (
        "a.yaml",
        f"macros: {{{DOUBLING}}}\nmodels: {{a: {{cmd: '${{m0}}'}}}}",
        "limit",
    ),
    "growing-alias": ("a.yaml", LAUGHS, "aliases expand"),
    "circular-alias": ("a.yaml", "models: &a {b: *a}", "*a has no anchor"),
    "open-quote": ("a.yaml", "models: {a: {cmd: 'llama-server \"'}}", "quotation"),
    "unknown-member": ("a.yaml", SWAP + "groups: {g: {members: [z]}}", "member 'z'"),
    "circular-set": ("a.yaml", SWAP + "matrix: {sets: {s: a & +s}}", "refers to itself"),
    "malformed-set": ("a.yaml", SWAP + "matrix: {sets: {s: a & (b}}", "malformed"),
}


@named("case", BAD)
def test_a_bad_file_is_named_with_the_cause(config, case):
    name, text, cause = case
    done = infercts("estimate", config(name, text))
    assert (done.status, done.out) == (2, "")
    assert f"{name}: " in done.err
    assert cause in done.err
