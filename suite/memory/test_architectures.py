"""Compute buffers against small models' launches on a CPU. test_recorded.py checks their caches."""

import pytest
from msgspec.structs import replace

from infercts.memory.architectures import CHECKED_ON_CPU
from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.logs.compare import beside_estimate, on_logged_devices
from infercts.memory.logs.fixtures import fixtures_in, read_fixture, stored_header
from infercts.memory.logs.reader import read_log
from infercts.memory.logs.records import LoggedModel
from infercts.memory.model import Model
from infercts.memory.units import MIB
from suite.memory.models import price, total
from suite.memory.recordings import RECORDINGS
from suite.naming import named

pytestmark = [pytest.mark.memory, pytest.mark.recorded]

CPU = RECORDINGS / "cpu"
LAUNCHES = {path.stem: path for path in fixtures_in(CPU)}
# An estimate as a share of the logged buffer. A whole graph is written out node by node.
WHOLE, OUTLINE = (0.98, 1.10), (0.99, 1.40)
WHOLE_GRAPHS = ("bert", "deepseek4", "gemma", "llama4", "minimax-m2", "nomic", "qwen3next")
# Builds after b11368 compute no logits for an embedding, or take a mixed batch on every model.
CHANGED_SINCE = {"qwen3-embedding-defaults", "llama-defaults", "mistral3-defaults"}


def small(name, **metadata):
    header = stored_header(LoggedModel(file=f"small-{name}.gguf"), [CPU])
    return Model(replace(header, metadata=header.metadata | metadata))


def launched(path):
    (load,) = read_fixture(path).loads
    headers = [stored_header(model, [CPU]) for model in (load.model, load.draft) if model]
    return load, Files(*map(Model, headers)), read_flags(load.args)[0]


@named("path", {name: path for name, path in LAUNCHES.items() if name not in CHANGED_SINCE})
def test_a_compute_buffer(path):
    load, files, launch = launched(path)
    rows = beside_estimate(load, estimate(files, on_logged_devices(launch, load)))
    is_whole = path.stem.startswith(WHOLE_GRAPHS) and not path.stem.startswith("deepseek41")
    least, most = WHOLE if is_whole else OUTLINE
    shares = [row.estimated / row.logged for row in rows if row.kind == "compute"]
    assert len(shares) == len(load.contexts)
    assert all(least <= share <= most for share in shares), shares


@named("path", {name: LAUNCHES[name] for name in sorted(CHANGED_SINCE)})
def test_the_margin_covers_what_later_builds_add(path):
    load, files, launch = launched(path)
    found = estimate(files, launch)
    logged = sum(buffer.mib for buffer in load.buffers if buffer.kind == "compute")
    assert total(found, "compute") + found.margin.total() >= logged * MIB


def test_each_architecture_that_is_called_checked_has_a_launch():
    loads = [read_fixture(path).loads[0] for path in LAUNCHES.values()]
    models = [model for load in loads for model in (load.model, load.draft) if model]
    assert set(CHECKED_ON_CPU) <= {model.architecture for model in models}


def test_each_fixture_is_what_its_log_says():
    for path in LAUNCHES.values():
        kept, read = read_fixture(path), read_log(path.with_suffix(".log"))
        assert (read.loads, read.provenance.sha256) == (kept.loads, kept.provenance.sha256)


@pytest.mark.parametrize("name", ["gemma-embedding", "dream", "llada", "bert"])
def test_a_model_with_no_cache_gets_none_whatever_its_header_says(name):
    assert total(price(small(name, **{"attention.causal": True}), "-c 4096"), "kv") == 0


def test_any_other_model_keeps_its_cache_when_it_is_not_causal():
    causal, other = small("llama"), small("llama", **{"attention.causal": False})
    assert total(price(other, "-c 4096"), "kv") == total(price(causal, "-c 4096"), "kv") > 0


def test_deepseek4_may_declare_a_head_that_its_file_lacks():
    header = small("deepseek4").header
    trunk = [weight for weight in header.weights if not weight.name.startswith("blk.6.")]
    metadata = header.metadata | {"block_count": 6}
    assert Model(replace(header, weights=trunk, metadata=metadata)).shape.trunk == 6


def test_deepseek41_copies_a_shared_cache_to_each_card_that_reads_it():
    model = small("deepseek41")  # blocks 3 to 5 share a cache of one cell a token
    one, two = (total(price(model, f"-c 4096 -np 1 {split}"), "kv") for split in ("", "-ts 4,3"))
    assert two - one == 4096 * (512 + 128) * 2


def test_kimi_k3_keeps_a_state_for_each_drafted_token():
    model = small("kimi-k3")
    plain, drafting = (price(model, f"-c 512 {f}") for f in ("", "--spec-type draft-eagle3"))
    assert total(drafting, "rs") == 4 * total(plain, "rs") > 0


@pytest.mark.parametrize("flags", ["", "-ngl 2 -fa off", "-nkvo --cpu-moe", "-ts 1,1 -ub 16"])
def test_on_a_card_no_rough_estimate_is_above_the_exact_one(flags):
    """The planner rules launches out by the rough ones."""
    for path in LAUNCHES.values():
        load, files, _ = launched(path)
        launch = read_flags([*load.args, "-ctk", "f16", "-ctv", "f16", *flags.split()])[0]
        rough, exact = (estimate(files, launch, d) for d in ("one block of each kind", "exact"))
        assert 0 < rough.device_price <= exact.device_price, path.stem
