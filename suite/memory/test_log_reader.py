"""The log reader: whole recorded logs in every spelling, and other builds' lines, made up here."""

import pytest
from msgspec.structs import astuple, replace

from infercts.errors import InputError
from infercts.memory.logs.fixtures import as_yaml, read_fixture
from infercts.memory.logs.reader import read_loads, read_log
from infercts.memory.logs.records import Failure
from suite.memory.recordings import H100
from suite.memory.spellings import SPELLINGS
from suite.naming import named

pytestmark = pytest.mark.memory

WHOLE_LOGS = {path.stem: path for path in sorted(H100.glob("*.log"))}
DENSE, FAILED_HEAD = WHOLE_LOGS["gemma-3-27b-00"], WHOLE_LOGS["qwen3.8-flash-next-01"]
HEADER = "llama_model_loader: loaded meta data with 20 key-value pairs and 9 tensors from a.gguf\n"


@pytest.fixture
def written(tmp_path):
    def write(data, name="server.log"):
        (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


def figures(load):
    return [(buffer.kind, buffer.buffer, buffer.mib) for buffer in load.buffers]


@pytest.mark.recorded
@named("log", WHOLE_LOGS)
def test_a_whole_log_gives_its_fixture(log):
    kept, read = read_fixture(log.with_suffix(".yaml")), read_log(log)
    # A fixture adds nvidia-smi's figures, and drops free memory if the card was shared.
    (expected,), (load,) = kept.loads, read.loads
    assert replace(load, runtime=expected.runtime, free_mib={}) == replace(expected, free_mib={})
    assert expected.free_mib in ({}, load.free_mib)
    assert read.provenance.sha256 == kept.provenance.sha256


@named("spell", SPELLINGS)
def test_a_spelling_changes_nothing(spell, written):
    assert read_log(written(spell(FAILED_HEAD.read_text()))).loads == read_log(FAILED_HEAD).loads


def test_loads_in_one_file_are_kept_apart(written):
    logs = list(WHOLE_LOGS.values())
    joined = written("".join(log.read_text() for log in logs))
    assert read_log(joined).loads == [read_log(log).loads[0] for log in logs]


def test_a_failure_is_read_at_the_default_verbosity(written):
    errors = "".join(line for line in FAILED_HEAD.read_text().splitlines(True) if " E " in line)
    (load,) = read_loads(written(errors))[1]
    assert (load.outcome, load.failed) == ("oom", Failure("compute", "CUDA0", "draft", 5053.94))
    with pytest.raises(InputError, match="-lv 4"):
        read_log(written(errors))


def test_a_log_that_is_cut_short_is_incomplete(written):
    (load,) = read_log(written(DENSE.read_text().partition("sched_reserve")[0])).loads
    assert load.outcome == "incomplete"
    assert figures(load) == figures(read_log(DENSE).loads[0])[:-2]


def test_an_early_build(written):
    log = f"""main: build = 2500 (0a1b2c3d)
        {HEADER}
        llm_load_print_meta: arch             = llama
        llm_load_print_meta: n_layer          = 3
        llm_load_print_meta: n_head_kv        = [2, 0, 2]
        llm_load_tensors:        CPU buffer size =    11.50 MiB
        llm_load_tensors:      Metal buffer size =   222.25 MiB
        llama_new_context_with_model: n_ctx      = 768
        llama_new_context_with_model: flash_attn = 0
        llama_kv_cache_init:      Metal KV buffer size =    33.00 MiB
        llama_new_context_with_model: KV self size = 33 MiB, K (q8_0): 11 MiB, V (f16): 22 MiB
        llama_new_context_with_model:        CPU  output buffer size =     0.44 MiB
        llama_new_context_with_model:      Metal compute buffer size =    55.00 MiB
    """
    (load,) = read_log(written(log)).loads
    assert figures(load) == [
        ("model", "CPU", 11.5),
        ("model", "Metal", 222.25),
        ("kv", "Metal", 33),
        ("output", "CPU", 0.44),
        ("compute", "Metal", 55),
    ]
    assert (load.outcome, load.build, load.model.architecture) == ("loaded", 2500, "llama")
    assert load.model.shape == {"block_count": 3, "attention.head_count_kv": [2, 0, 2]}
    (context,) = load.contexts
    settings = context.n_ctx, context.flash_attn, context.type_k, context.type_v
    assert settings == (768, "disabled", "q8_0", "f16")


@pytest.mark.parametrize("mark", ["no_alloc = 1", "vocab_only = 1"])
def test_a_dry_run_is_no_load(mark, written):
    def one_pass(printed, size):
        return f"""{HEADER}
            print_info: {printed}
            load_tensors: CUDA0 model buffer size = {size} MiB
            llama_context: n_ctx = 512
            sched_reserve: CUDA0 compute buffer size = 7.00 MiB
        """

    (load,) = read_log(written(one_pass(mark, "0.00") + one_pass("no_alloc = 0", "90.00"))).loads
    assert figures(load) == [("model", "CUDA0", 90), ("compute", "CUDA0", 7)]


def test_caches_add_up_and_a_compute_buffer_is_replaced(written):
    log = f"""{HEADER}
        llama_context: n_ctx = 512
        llama_kv_cache: ROCm0 KV buffer size = 16.00 MiB
        llama_kv_cache: ROCm0 KV buffer size = 16.00 MiB
        sched_reserve: ROCm0 compute buffer size = 70.00 MiB
        sched_reserve: ROCm0 compute buffer size = 75.00 MiB
        llama_context: n_ctx = 256
        llama_memory_recurrent: ROCm0 RS buffer size = 4.00 MiB
        sched_reserve: ROCm0 compute buffer size = 30.00 MiB
    """
    (load,) = read_log(written(log)).loads
    assert [(buffer.context, buffer.kind, buffer.mib) for buffer in load.buffers] == [
        ("target", "kv", 16),
        ("target", "kv", 16),
        ("target", "compute", 75),
        ("context 2", "rs", 4),
        ("context 2", "compute", 30),
    ]


def test_a_projector(written):
    log = f"""{DENSE.read_text()}
        clip_ctx: CLIP using CUDA0 backend
        load_hparams: model size:   800.50 MiB
        alloc_compute_meta:  CUDA0 compute buffer size = 120.25 MiB
        alloc_compute_meta:    CPU compute buffer size =   9.00 MiB
    """
    (load,) = read_log(written(log)).loads
    assert load.buffers[:-3] == read_log(DENSE).loads[0].buffers
    assert [astuple(buffer) for buffer in load.buffers[-3:]] == [
        ("projector", "CUDA0", 800.5, "target", "weights"),
        ("projector", "CUDA0", 120.25, "target", "compute"),
        ("projector", "CPU", 9, "target", "compute"),
    ]


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ('time=2026-03-04T05:06:07Z level=INFO source=server.go:1 msg="starting"', "ollama"),
        ("llama_init_from_model: fused_moe = 1", "ik_llama.cpp"),
    ],
    ids=["ollama", "ik"],
)
def test_the_program_is_named(line, program, written):
    (load,) = read_log(written(f"{line}\nload_tensors: CPU model buffer size = 1.00 MiB")).loads
    assert load.program == program


REFUSALS = {
    "vulkan": (
        """ggml_vulkan: Device memory allocation of size 3145728 failed.
        llama_model_load: error loading model: unable to allocate Vulkan0 buffer""",
        Failure("model", "Vulkan0", "target", 3),
    ),
    "rocm": (
        """load_tensors: ROCm0 model buffer size = 5.00 MiB
        llama_context: n_ctx = 512
        alloc_buffer: allocating 64.00 MiB on device 1: cudaMalloc failed: out of memory
        llama_init_from_model: failed to allocate buffer for rs cache""",
        Failure("rs", "ROCm1", "target", 64),
    ),
    "host": (
        """ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 8388608
        llama_init_from_model: failed to allocate buffer for kv cache""",
        Failure("kv", "CPU", "target", 8),
    ),
    "after-the-load": (
        """sched_reserve: CUDA0 compute buffer size = 5.00 MiB
        main: model loaded
        CUDA error: out of memory
          current device: 2, in function alloc""",
        Failure("scratch", "CUDA2", "target"),
    ),
    "overcome": (
        """llama_context: n_ctx = 512
        ggml_gallocr_reserve_n: failed to allocate CUDA0 buffer of size 8388608
        sched_reserve: CUDA0 compute buffer size = 2.00 MiB""",
        None,
    ),
}


@named("refusal", REFUSALS)
def test_what_was_refused(refusal, written):
    lines, failure = refusal
    (load,) = read_loads(written(HEADER + lines))[1]
    assert load.failed == failure


def test_a_command_keeps_only_what_sizes_memory(written):
    command = "$ ./llama-server --api-key secret -c 4096 -md /home/me/d.gguf -t 8 2>&1 | tee log"
    (load,) = read_log(written(f"{command}\nload_tensors: CPU model buffer size = 1.00 MiB")).loads
    assert load.args == ["-c", "4096", "-md", "d.gguf"]


def test_a_fixture_typed_by_hand_reads_like_a_clean_one(written):
    fixture = read_log(FAILED_HEAD)
    load = fixture.loads[0]
    load.args = ["-c", "262144", "-fa", "off"]
    clean = as_yaml(fixture)
    typed = clean
    for old, new in {
        "[-c, '262144', -fa, 'off']": "-c 262144 -fa off",
        "n_ctx: 262144": "n_ctx: 256k",
        "type_k: q8_0": "type_k: Q8_0",
        "kv_unified: true": "kv_unified: Yes",
        "\n": "  \r\n",
    }.items():
        assert old in typed
        typed = typed.replace(old, new)
    assert read_fixture(written(clean, "clean.yaml")) == fixture
    assert read_fixture(written(typed.encode("utf-8-sig"), "typed.yaml")) == fixture
