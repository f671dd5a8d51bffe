"""What --fit chooses, against llama.cpp's own choices and against its aim."""

import pytest
from msgspec.structs import replace

from infercts.memory.estimate import Files, estimate
from infercts.memory.fit import fit
from infercts.memory.flags import read_flags
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.model import Model
from infercts.memory.units import GIB, MIB
from suite.memory import models
from suite.memory.models import stored_model, write_gguf
from suite.naming import named

pytestmark = pytest.mark.memory

LEAN = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps=CPU"


def lean_from(first):
    return rf"blk\.({'|'.join(map(str, range(first, 24)))}){LEAN}"


# Experts, devices and flags; then the choice of b9222's llama-fit-params for the same generated
# model, on Mesa's software Vulkan devices, each of which reports 2 GiB free.
REAL_CHOICES = {
    "context-of-two-slots": (0, 1, "-fitt 300 -np 2", "-c 20992"),
    "least-context-then-layers": (0, 1, "-fitt 1500", "-c 4096 -ngl 14"),
    "given-context": (0, 1, "-fitt 1200 -c 8192", "-ngl 18"),
    "layers-on-two": (0, 2, "-fitt 1500,1700 -c 8192", "-ngl 17 -ts 10,7"),
    "experts": (
        *(32, 1, "-fitt 1000 -c 8192"),
        rf"-ngl 25 -ot blk\.(5)\.ffn_(gate|up|gate_up|down)=CPU,{lean_from(6)}",
    ),
    "experts-on-two": (
        *(32, 2, "-fitt 1000"),
        r"-c 4096 -ngl 25 -ts 9,16 -ot blk\.(8)\.ffn_(gate|gate_up|down)=Vulkan1,"
        rf"blk\.(16)\.ffn_down=CPU,{lean_from(17)}",
    ),
    "experts-on-three": (
        *(32, 3, "-fitt 1300,1000,1400 -c 8192"),
        r"-ngl 25 -ts 6,8,11 -ot blk\.(5)\.ffn_(gate|gate_up|down)=Vulkan1,"
        rf"blk\.(13)\.ffn_down=Vulkan2,blk\.(17)\.ffn_down=CPU,{lean_from(18)}",
    ),
}


def fitted(model, flags, *free):
    model = stored_model(model) if isinstance(model, str) else model
    launch = read_flags(flags.split(), [f"CUDA{index}" for index in range(len(free))])[0]
    if len(free) > 1 and not launch.split:
        launch = replace(launch, split=free)
    return fit(Files(model), launch, launch.fit, free)


@named("case", REAL_CHOICES)
def test_it_chooses_as_llama_cpp_did(case, tmp_path, monkeypatch):
    experts, count, flags, chosen = case
    inner = 1024 if experts else 8192
    sizes = {"BLOCKS": 24, "WIDTH": 1024, "HEADS": 8, "KV_HEADS": 4, "HEAD": 128, "INNER": inner}
    for name, size in sizes.items():
        monkeypatch.setattr(models, name, size)
    metadata = models.small_metadata(experts) | {"context_length": 32768}
    path = write_gguf(tmp_path / "a.gguf", "llama", metadata, models.small_tensors(experts, 1024))
    devices = ",".join(f"Vulkan{index}" for index in range(count))
    flags = f"-dev {devices} -fa on -np 1 {flags}"
    assert " ".join(fitted(Model(read_gguf(path)), flags, *[2 * GIB] * count).flags) == chosen


@pytest.mark.parametrize("cards", [1, 3])
@pytest.mark.parametrize("name", ["qwen3-8b", "gpt-oss-20b", "qwen3.8-27b", "qwen3.6-35b-a3b"])
def test_the_choice_meets_each_target_and_its_flags_repeat_it(name, cards, draws):
    model = stored_model(name)
    share = model.header.weight_bytes / cards
    free = [1.5 * GIB + share * draws.uniform(0.3, 0.8) for _ in range(cards)]
    given = "--spec-type draft-mtp" if model.has_head and draws.random() < 0.5 else ""
    found = fitted(model, given, *free)
    assert found.flags
    assert found.gave_up is None
    for device, size in zip(found.launch.devices, free, strict=True):
        assert found.estimate.buffers_on(device) <= size - GIB
    repeated = read_flags([*given.split(), *found.flags, "--fit", "off"], found.launch.devices)[0]
    assert estimate(Files(model), repeated) == found.estimate


def test_nothing_changes_from_the_byte_at_which_it_fits():
    needed = models.price("qwen3-8b", "").buffers_on("CUDA0") + GIB
    assert fitted("qwen3-8b", "", needed).flags == []
    assert fitted("qwen3-8b", "", needed - 1).flags == ["-c", str(40960 - 256)]


def test_context_zero_forbids_a_shorter_one_and_fit_ctx_sets_the_least():
    assert fitted("qwen3-8b", "-c 0", 8 * GIB).launch.context == 40960
    assert fitted("qwen3-8b", "--fit-ctx 30000", 8 * GIB).flags[:3] == ["-c", "30000", "-ngl"]


@pytest.mark.parametrize("flags", ["-ngl all", "-ngl 99", "--n-cpu-moe 1", "-ts 1,1"])
def test_given_placement_leaves_only_the_context_to_change(flags):
    found = fitted("gpt-oss-20b", flags, 4 * GIB, 4 * GIB)
    assert found.flags == ["-c", "4096"]
    assert "moves no weights" in found.gave_up


def test_a_head_that_is_not_loaded_still_counts_as_a_layer():
    shape = stored_model("qwen3.8-27b").shape
    found = fitted("qwen3.8-27b", "-c 4096", 12 * GIB)
    layers = found.launch.offload.layers
    assert shape.blocks > shape.trunk
    assert found.estimate.buffers_on("CUDA0") <= 11 * GIB
    assert models.price("qwen3.8-27b", f"-c 4096 -ngl {layers + 1}").buffers_on("CUDA0") > 11 * GIB


def test_without_a_gpu_the_context_suits_the_ram():
    found = fitted("qwen3-8b", "-dev none", 8 * GIB)
    assert 7 * GIB - 40 * MIB < found.estimate.host_price <= 7 * GIB
