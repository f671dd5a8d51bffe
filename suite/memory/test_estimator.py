"""What no recorded launch shows: flags' spellings, shards, unknown models, several cards."""

import gguf
import pytest

from infercts.errors import InputError
from infercts.memory.caveats import assumptions, unverified
from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.model import Model
from infercts.memory.projector import projector_of
from infercts.memory.units import MIB, TENSOR_TYPES
from suite.memory import models
from suite.memory.models import price, small_metadata, small_tensors, total, write_gguf

pytestmark = pytest.mark.memory

F16_CELL = 2 * models.KV_HEADS * models.HEAD * 2  # K and V of one of the small model's layers


@pytest.fixture
def small(tmp_path):
    def make(architecture="llama", metadata=None, tensors=None):
        keys, weights = small_metadata() | (metadata or {}), small_tensors() | (tensors or {})
        return Model(read_gguf(write_gguf(tmp_path / "small.gguf", architecture, keys, weights)))

    return make


def doubts(model, flags=""):
    return " ".join(unverified(Files(model), read_flags(flags.split())[0]))


def test_type_sizes_are_those_of_the_gguf_package():
    theirs = {kind.value: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    shared = theirs.keys() & TENSOR_TYPES.keys()
    assert len(shared) >= 29
    assert {kind: TENSOR_TYPES[kind][1:] for kind in shared} == {k: theirs[k] for k in shared}


def test_a_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    path = models.write_small(tmp_path / "small.gguf", experts=4, vocabulary=600)
    header, theirs = read_gguf(path), gguf.GGUFReader(path)
    assert header.metadata == pytest.approx(small_metadata(experts=4))
    assert [(w.name, w.shape, w.size, theirs.data_offset + w.offset) for w in header.weights] == [
        (t.name, tuple(t.shape), t.n_bytes, t.data_offset) for t in theirs.tensors
    ]


def test_any_shard_gives_the_whole_model(tmp_path, small):
    whole = price(small(), "")
    for shard in models.write_shards(tmp_path, 3):
        assert price(Model(read_gguf(shard)), "") == whole


def test_an_unknown_architecture_is_priced_from_its_header_with_more_margin(small):
    known, unknown = small(), small("novel")
    assert price(unknown, "").allocations == price(known, "").allocations
    assert price(unknown, "").overhead > price(known, "").overhead
    assert doubts(known) == ""
    assert "architecture novel" in doubts(unknown)


def test_an_unknown_tensor_type_is_sized_from_the_offsets(small):
    name, shape = "blk.1.ffn_up.weight", (models.WIDTH, models.INNER)
    model = small(tensors={name: (shape, 200)})
    assert [w.size for w in model.header.weights if w.name == name] == [shape[0] * shape[1]]
    assert "tensor type 200" in doubts(model)


def test_geometry_is_taken_layer_by_layer(small):
    metadata = {
        "attention.head_count_kv": [1, 2, 4, 2],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [True, False, True, False],
    }
    found = price(small("novel", metadata), "-c 8192 -np 1")
    a_head = F16_CELL // models.KV_HEADS
    assert total(found, "kv") == a_head * ((2 + 2) * 8192 + (1 + 4) * (1024 + 512))


@pytest.mark.parametrize(
    ("architecture", "window"), [("cohere2", 512), ("llama4", 8192), ("smallthinker", 4096)]
)
def test_the_window_is_the_one_that_llama_cpp_takes(small, architecture, window):
    found = price(small(architecture, {"attention.sliding_window": 512}), "-c 16384 -np 1")
    assert total(found, "kv") == F16_CELL * (16384 + 3 * (window + 512))


@pytest.mark.parametrize("architecture", ["exaone4", "phi3", "novel"])
def test_a_window_that_llama_cpp_may_ignore_saves_nothing(small, architecture):
    found = price(small(architecture, {"attention.sliding_window": 512}), "-c 16384 -np 1")
    assert total(found, "kv") == F16_CELL * 16384 * models.BLOCKS


def test_several_cards_take_layers_by_their_shares(small):
    model = small()
    found = price(model, "-c 1024 -ts 3,2")  # of five layers: the last is the output
    assert [total(found, "kv", card) for card in ("CUDA0", "CUDA1")] == [
        blocks * 1024 * F16_CELL for blocks in (3, 1)
    ]
    assert total(found, "model") == total(price(model, ""), "model")
    assert all(found.price_on(c) > found.buffers_on(c) + 600 * MIB for c in ("CUDA0", "CUDA1"))
    assert "several cards" in doubts(model, "-ts 3,2")


def test_another_backend_is_named_and_unverified(small):
    model = small()
    buffers = {allocation.buffer for allocation in price(model, "-dev Vulkan0").allocations}
    assert buffers == {"CPU_Mapped", "Vulkan0", "Vulkan_Host"}
    assert "Vulkan0" in doubts(model, "-dev Vulkan0")


def test_a_projector_is_priced_where_it_runs(tmp_path, small):
    sizes = {"block_count": 1, "embedding_length": 64, "patch_size": 16, "image_size": 512}
    keys = {f"vision.{key}": value for key, value in sizes.items()}
    tensors = {"v.blk.0.ffn_up.weight": ((64, 4096), gguf.GGMLQuantizationType.F16)}
    projector = projector_of(read_gguf(write_gguf(tmp_path / "p.gguf", "clip", keys, tensors)))
    files = Files(small(), projector=projector)
    on_card, on_host = (estimate(files, read_flags(f)[0]) for f in ([], ["--no-mmproj-offload"]))
    assert projector.weights == 64 * 4096 * 2
    assert projector.compute > 4 * 64 * (512 // 16) ** 2  # one activation for each patch
    assert total(on_card, "projector", "CUDA0") == projector.weights + projector.compute
    assert total(on_host, "projector", "CPU") == projector.weights + projector.compute
    assert total(on_host, "projector", "CUDA0") == 0


def test_a_lazy_table_and_mapped_gaps_are_not_resident():
    lazy, loaded = (price("qwen3.8-flash-next", f"-c 512 --lazy-mode {m}") for m in ("on", "off"))
    assert loaded.host_price - lazy.host_price == 28_800_138_240
    mapped, read = (price("gpt-oss-20b", f"-c 512 -ncmoe 3 -lm {m}") for m in ("mmap", "none"))
    assert mapped.host_price == pytest.approx(read.host_price, abs=MIB)


@pytest.mark.parametrize(
    ("flags", "same"),
    [
        ("", "-b 2048 -ub 512 -np -1 -fa auto -ctk f16 -ctv f16 -ngl auto --fit on -fitt 1024"),
        ("", "-np 4 -kvu"),
        ("", "--temp 0.7 -t 8 --jinja --host 0.0.0.0 --seed -1 --alias -x"),
        ("-c 131072 -ub 128 -np 2", "--ctx-size=131072 --ubatch_size 128 --parallel 2"),
        ("-c 131072 -ctk q8_0", "-c 128k -ctk Q8_0"),
        ("-c 4096", "-c 512 -c 4096"),
        ("-fa on -ngl 7", "-fa -ngl 7"),
        ("--load-mode none", "--no-mmap"),
    ],
    ids=["defaults", "auto-slots", "inert", "long", "typed", "last-wins", "bare-fa", "no-mmap"],
)
def test_spellings_of_one_launch(flags, same):
    launch, warnings = read_flags(same.split())
    assert launch == read_flags(flags.split())[0]
    assert all(warning.startswith("write ") for warning in warnings)


@pytest.mark.parametrize(
    "flags", ["--lora a.gguf", "--split-mode row", "--fit on", "--spec-type eagle3", "--novel 3"]
)
def test_a_flag_that_is_not_modelled_is_named(flags):
    """Without a card, that includes what --fit would change."""
    launch, warnings = read_flags([*flags.split(), "-c", "512"])
    (remark,) = warnings or [assumptions(launch, is_fitted=False)]
    assert flags.split()[0] in remark
    assert warnings or "as it stands" in remark


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("glm-4.7-flash", "-ctk q8_0", "-ctk and -ctv to be the same"),
        ("qwen3-8b", "--spec-type draft-mtp", "no MTP head"),
        ("qwen3.8-flash-next-mtp", "", "only an MTP head"),
        ("qwen3-8b", "-ot exps=GPU9", "unknown device 'GPU9'"),
    ],
    ids=["mla-types", "no-head", "head-alone", "no-such-device"],
)
def test_a_launch_that_cannot_start_is_refused(model, flags, cause):
    with pytest.raises(InputError, match=cause):
        price(model, flags)
