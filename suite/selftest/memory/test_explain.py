"""`infercts explain`: what it takes for a failure, and whether its cures mend that failure."""

import shlex

import pytest

from infercts.memory.units import GIB, MIB
from suite.memory.command_line import infercts
from suite.memory.models import price, total, write_restored
from suite.naming import named
from suite.selftest.memory.made_up_logs import SERVING, load_lines, prefixed, written

pytestmark = pytest.mark.selftest

KERNEL = "box kernel: Out of memory: Killed process {} total-vm:9kB, anon-rss:9437184kB"
HOST, KILLED, METAL = (
    "Out of memory on the host after",
    "was killed after",
    "Out of memory on Metal",
)
# The device, the lines after the load, and what must be said.
AFTER_THE_LOAD = {
    "kernel": (
        "CUDA0",
        KERNEL.format("41 (llama-server)"),
        "killed the server, when it held 9,216",
    ),
    "cgroup": ("CUDA0", "[ 91.2] Memory cgroup out of memory: Killed process 7 (ollama)", HOST),
    "constraint": ("CUDA0", "oom-kill:constraint=CONSTRAINT_NONE,task=llama-server,pid=7", HOST),
    "earlyoom": ("CUDA0", 'sending SIGTERM to process 7 uid 1 "llama-server": badness 9', HOST),
    "systemd": ("CUDA0", "systemd[1]: chat.service: Failed with result 'oom-kill'.", HOST),
    "oomd": ("CUDA0", "systemd-oomd[5]: Killed /a/llama.service due to memory pressure", HOST),
    "kubernetes": ("CUDA0", "  Reason:   OOMKilled\n  Exit Code:  137", HOST),
    "slurm": ("CUDA0", "slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch", HOST),
    "bash": ("CUDA0", "Killed", KILLED),
    "script": ("CUDA0", "./run.sh: line 3:  812 Killed     ./llama-server -m a.gguf -c 1", KILLED),
    "job": ("CUDA0", "[1]+  Killed      llama-server -m a.gguf", KILLED),
    "zsh": ("CUDA0", "zsh: killed     ./llama-server -m a.gguf", KILLED),
    "compose": ("CUDA0", "chat-1 exited with code 137", KILLED),
    "ollama": (
        "CUDA0",
        'level=ERROR source=sched.go:4 error="llama runner process has terminated: signal: killed"',
        KILLED,
    ),
    "llama-swap": ("CUDA0", "[WARN] <chat> ExitError >> signal: killed, exit code: -1", KILLED),
    "prompt-cache": (
        "CUDA0",
        "E srv alloc: failed to allocate memory for prompt cache state: std::bad_alloc",
        "RAM for the prompt cache was refused",
    ),
    "heap": ("CUDA0", "terminate called after throwing an instance of 'std::bad_alloc'", HOST),
    "cuda": ("CUDA0", "CUDA error: out of memory", "CUDA0 after the load"),
    "cublas": ("CUDA0", "CUDA error: the resource allocation failed", "CUDA0 after the load"),
    "rocm": ("ROCm0", "ROCm error: out of memory", "ROCm0 after the load"),
    "larger-graph": (
        "CUDA0",
        "ggml_gallocr_reserve_n: failed to allocate CUDA0 buffer of size 8388608",
        "CUDA0 after the load: the target context's compute buffer, of 8.00 MiB",
    ),
    "vulkan": (
        "Vulkan0",
        "  what():  vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        "Vulkan0 after the load",
    ),
    "vulkan-scratch": ("Vulkan0", "a.cpp:7320: Requested preallocation size is too large", "limit"),
    "sycl-pool": (
        "SYCL0",
        "alloc: can't allocate 1048576 Bytes of memory on device/GPU",
        "SYCL0 after the load",
    ),
    "sycl-runtime": (
        "SYCL0",
        "level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "SYCL0 after the load",
    ),
    "metal": (
        "MTL0",
        "ggml_metal_synchronize: error: command buffer 0 failed with status 5\n"
        "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        METAL,
    ),
    "early-metal": (
        "Metal",
        "warning: current allocated size is greater than the recommended max working set size\n"
        "ggml_metal_graph_compute: command buffer 1 failed with status 5",
        METAL,
    ),
    "metal-hang": ("MTL0", "error: command buffer 0 failed with status 5", "something else"),
    "assertion": ("CUDA0", "/home/ann/ggml.c:9: GGML_ASSERT(n > 0) failed", "GGML_ASSERT(n > 0)"),
    "illegal-access": ("CUDA0", "CUDA error: an illegal memory access was encountered", "illegal"),
    "segfault": ("CUDA0", "Segmentation fault (core dumped)", "Segmentation fault"),
    "device-lost": ("Vulkan0", "vk::Queue::submit: ErrorDeviceLost", "DeviceLost"),
    "decode": ("CUDA0", "llama_decode: failed to decode, ret = -3", "failed to decode"),
    "error-level": ("CUDA0", "9.01.002.003 E srv  decode: Context size has been exceeded.", "size"),
    "exit": (
        "CUDA0",
        "systemd[1]: a.service: Main process exited, code=dumped, status=6/ABRT",
        "6",
    ),
}
HARMLESS = {
    "requests": "srv log_server_r: done request: POST /v1/chat/completions 10.0.0.1 200",
    "quoted-error": 'srv log_server_r: request: {"content": "CUDA error: out of memory. Killed"}',
    "other-victim": KERNEL.format("99 (chrome)")
    + "\nsystemd[1]: app.scope: Failed with result 'oom-kill'.",
    "stopped": "srv operator(): cleaning up before exit...\nchat-1 exited with code 137",
    "slow-to-stop": "systemd[1]: llama.service: State 'stop-sigterm' timed out. Killing.\n"
    "systemd[1]: llama.service: Main process exited, code=killed, status=9/KILL",
    "next-start": "common_download_file_single_online: HEAD failed, status: 404",
    "inspected": '"OOMKilled": false,',
}


def explained(folder, log, *arguments):
    done = infercts("explain", written(folder, log), *arguments)
    assert done.status == 0, done.err
    return done.out


@pytest.fixture
def cures(tmp_path):
    """What is said, and the estimate of each command that is offered."""

    def run(model, log, *options, devices=""):
        shown = explained(tmp_path, log, write_restored(tmp_path / "m.gguf", model), *options)
        commands = [shlex.split(line) for line in shown.splitlines() if "   llama-server" in line]
        assert commands, shown
        return shown, [price(model, " ".join([*words[3:], devices])) for words in commands]

    return run


@named("case", AFTER_THE_LOAD)
def test_trouble_after_the_load(case, tmp_path):
    device, lines, words = case
    shown = explained(tmp_path, load_lines(flags=f"-c 8192 -dev {device}") + SERVING + lines)
    assert words in shown.splitlines()[0]
    assert "model loaded" not in shown
    assert ("--cache-ram" in shown) == ("host" in shown)


@named("lines", HARMLESS)
def test_a_log_with_nothing_wrong(lines, tmp_path):
    assert explained(tmp_path, load_lines() + SERVING + lines).endswith(": the model loaded.\n")


@pytest.mark.parametrize(
    ("device", "lines", "words"),
    [
        ("SYCL0", "alloc_buffer: can't allocate 2097152 Bytes of memory on device", "of 2.00 MiB"),
        ("Metal", "init: error: failed to allocate buffer, size = 3.00 MiB", "on Metal: the"),
        ("MTL0", "alloc: failed to allocate Metal buffer of 1048576 bytes (out of memory)", "MTL0"),
        ("CUDA0", "Killed", "killed during the load"),
    ],
    ids=["sycl", "early-metal", "metal", "killed"],
)
def test_a_failure_during_the_load(device, lines, words, tmp_path):
    shown = explained(tmp_path, load_lines(flags=f"-c 8192 -dev {device}", until="kv") + lines)
    assert words in shown
    assert "--cache-ram" not in shown


def test_a_kill_names_the_service_that_died(tmp_path):
    first, second = (load_lines(model) + SERVING for model in ("qwen3-8b", "qwen3-0.6b"))
    log = prefixed("box a[41]: ", first) + prefixed("box b[42]: ", second) + KERNEL.format("41 (a)")
    assert "load 1 of the log's 2 (qwen3-8b.gguf)" in explained(tmp_path, log)


def refusal(device, size, cause=""):
    return f"{cause}\nggml_gallocr_reserve_n: failed to allocate {device} buffer of size {size}\n"


@pytest.mark.parametrize(
    ("device", "cause", "limit"),
    [
        ("Vulkan0", "ggml_vulkan: Requested buffer size exceeds device buffer size limit", 4),
        ("Vulkan0", "ggml_vulkan: 0 = Radeon (AMD proprietary driver) | uma: 0", 2),
        ("SYCL0", "", 4),
    ],
    ids=["named", "amd-windows", "inferred"],
)
def test_each_cure_brings_a_buffer_under_the_drivers_limit(device, cause, limit, cures):
    model, flags = "qwen3-30b-a3b", f"-c 70016 -np 1 -fa off -dev {device}"
    size = total(price(model, flags), "compute", device)
    log = load_lines(model, flags, 98304, "compute")
    if "exceeds" in cause:
        log += f"ggml_vulkan: Device memory allocation of size {size} failed.\n"
    shown, found = cures(model, log + refusal(device, size, cause), "--vram", 96)
    assert f"limit on one buffer ({limit} GiB here)" in shown
    assert "another process" not in shown
    assert all(total(one, "compute", device) < limit * GIB for one in found)


def test_moving_layers_does_not_shrink_one_layers_cache(cures):
    flags = "-c 1200000 -np 1 -dev Vulkan0"
    log = load_lines("qwen3-0.6b", flags, 200000, "kv") + (
        f"ggml_vulkan: Device memory allocation of size {1200128 * 2048} failed.\n"
        "ggml_vulkan: Requested buffer size exceeds device buffer size limit\n"
        "llama_init_from_model: failed to allocate buffer for kv cache\n"
    )
    _, found = cures("qwen3-0.6b", log)
    assert all(total(one, "kv") / (2 * 28) < 2 * GIB for one in found)


def test_a_tensor_over_the_limit_is_kept_on_the_host(cures):
    log = load_lines("gemma-3-27b", "-c 512 -dev Vulkan0", until="model") + (
        f"ggml_vulkan: Device memory allocation of size {1103 * MIB} failed.\n"
        "ggml_vulkan: Requested buffer size exceeds device buffer size limit\n"
        "llama_model_load: error loading model: unable to allocate Vulkan0 buffer\n"
    )
    _, (found,) = cures("gemma-3-27b", log)
    whole = price("gemma-3-27b", "-c 512 -dev Vulkan0")
    assert total(whole, "model", "Vulkan0") - total(found, "model", "Vulkan0") > GIB


def test_where_another_process_held_memory_a_cure_takes_no_more_than_was_got(cures):
    whole = price("qwen3-8b", "-c 32768")
    log = load_lines(flags="-c 32768", until="compute")
    shown, found = cures("qwen3-8b", log + refusal("CUDA0", total(whole, "compute", "CUDA0")))
    got = whole.buffers_on("CUDA0") - total(whole, "compute", "CUDA0")
    assert "another process" in shown
    assert all(one.buffers_on("CUDA0") <= got for one in found)


def test_a_full_card_hands_layers_to_one_with_room(cures):
    flags = "-c 32768 -ts 3,1"
    size = total(price("qwen3-32b", flags), "kv", "CUDA0")
    log = load_lines("qwen3-32b", flags, 18000, "kv")
    log += f"alloc: allocating {size / MIB:.2f} MiB on device 0: cudaMalloc failed: out of memory"
    shown, found = cures("qwen3-32b", log)
    assert "\n1. -ts " in shown
    assert all(one.price_on(card) <= 18500 * MIB for one in found for card in ("CUDA0", "CUDA1"))


def test_each_cure_fits_metals_working_set(cures):
    log = load_lines("qwen3-30b-a3b", "-c 16384 -dev MTL0", 12287) + SERVING
    shown, found = cures("qwen3-30b-a3b", log + "error: Insufficient Memory")
    assert all(one.price_on("MTL0") <= 12287 * MIB for one in found)
    assert shown.count("--load-mode none") == 2 * len(found)


@pytest.mark.parametrize(("ram", "most"), [((), 9), (("--ram", 3), 3)], ids=["held", "given"])
def test_each_cure_for_a_kill_limits_what_the_host_grows_to(ram, most, cures):
    log = load_lines("qwen3.8-27b", "-c 65536 -np 1") + SERVING + KERNEL.format("7 (llama-server)")
    _, found = cures("qwen3.8-27b", log, *ram)
    assert all(one.host_peak - total(one, "model", "CPU_Mapped") < most * GIB for one in found)


def test_weights_that_the_host_refused_are_mapped_instead(cures):
    flags = "-c 4096 --cpu-moe --no-mmap"
    size = total(price("qwen3-30b-a3b", flags), "model", "CUDA_Host")
    log = load_lines("qwen3-30b-a3b", flags, until="model")
    log += f"alloc_tensor_range: failed to allocate CUDA_Host buffer of size {size}"
    shown, _ = cures("qwen3-30b-a3b", log, "--ram", 12)
    assert "\n1. --load-mode mmap" in shown


def test_a_cure_starts_from_what_fit_chose(cures):
    log = load_lines(flags="-c 25856").replace(" -c 25856", "") + SERVING
    log = log.replace("n_batch = 2048", "n_ctx = 25856") + "CUDA error: out of memory"
    _, found = cures("qwen3-8b", log)
    assert all(total(one, "kv") <= total(price("qwen3-8b", "-c 25856"), "kv") for one in found)


def test_a_cure_allows_for_a_build_whose_buffer_is_larger_than_the_estimate(cures):
    whole = price("qwen3-8b", "-c 32768")
    free = round(whole.price_on("CUDA0") / MIB)
    log = load_lines(flags="-c 32768", free=free, until="compute")
    _, found = cures("qwen3-8b", log + refusal("CUDA0", 20 * total(whole, "compute", "CUDA0")))
    needs = [one.price_on("CUDA0") + 19 * total(one, "compute", "CUDA0") for one in found]
    assert max(needs) <= (free + 500) * MIB


def test_the_kernels_own_log_is_enough(tmp_path):
    shown = explained(tmp_path, KERNEL.format("7 (llama-server)"))
    assert "--cache-ram" in shown
    assert "the load" not in shown
