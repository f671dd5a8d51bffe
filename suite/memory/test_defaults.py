"""What llama-server allocates that no flag spells out, and what it adds to the host later."""

import pytest
from msgspec.structs import replace

from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.model import Model
from infercts.memory.units import MIB, mib
from suite.memory.models import price, stored_model, total, write_gguf, write_shards, write_small

pytestmark = pytest.mark.memory

HYBRID, FLASH_NEXT = "qwen3.8-27b", "qwen3.8-flash-next"
HYBRID_STATE_MIB = 149.62  # of one slot


def with_draft(name, draft, flags):
    files = Files(stored_model(name), stored_model(draft))
    return estimate(files, read_flags(["-md", "draft.gguf", *flags.split()])[0])


def integrated(flags):
    launch = replace(read_flags(flags.split())[0], integrated=True)
    return estimate(Files(stored_model(FLASH_NEXT)), launch)


@pytest.mark.parametrize(
    ("flags", "kv_mib"),
    [("-np 4", 23040), ("-np 4 -c 0", 23040), ("-np 4 --fit off", 5760), ("-np 4 -kvu", 5760)],
)
def test_under_fit_each_stream_gets_the_trained_context(flags, kv_mib):
    assert total(price("qwen3-8b", flags), "kv") == kv_mib * MIB


def test_a_head_file_implies_mtp():
    implied, named = (
        with_draft(FLASH_NEXT, f"{FLASH_NEXT}-mtp", f"-c 512 {flags}")
        for flags in ("", "--spec-type draft-mtp")
    )
    assert implied == named


@pytest.mark.parametrize(
    ("kind", "copies"),
    [("draft-dflash", 4), ("draft-eagle3", 4), ("draft-dspark", 4), ("ngram-mod", 1)],
)
def test_drafts_that_are_rolled_back_multiply_the_state(kind, copies):
    found = price(HYBRID, f"-c 512 --spec-type {kind}")
    assert total(found, "rs") / MIB == pytest.approx(4 * copies * HYBRID_STATE_MIB, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "depth"),
    [
        ("--spec-type ngram-mod", 64),
        ("--spec-default --spec-ngram-mod-n-max 100", 100),
        ("--spec-type ngram-cache,ngram-simple", 48),
    ],
)
def test_ngram_methods_reserve_logits_for_their_drafts(flags, depth):
    logits = 4 * (1 + depth) * 4 * stored_model("qwen3-8b").vocabulary
    compute = total(price("qwen3-8b", f"-c 512 {flags}"), "compute", "CUDA0")
    assert logits < compute < logits + 32 * MIB  # the activations that they are computed from


def test_a_draft_has_its_own_microbatch_and_devices():
    usual, small, moved = (
        with_draft("qwen3-8b", "qwen3-0.6b", f"-c 512 -dev CUDA0 {flags}")
        for flags in ("", "--spec-draft-n-ubatch 64", "-devd CUDA1")
    )
    changed = {(a.context, a.kind) for a in set(small.allocations) - set(usual.allocations)}
    assert changed == {("draft", "compute")}
    assert small.buffers_on("CUDA0") < usual.buffers_on("CUDA0")
    assert moved.buffers_on("CUDA0") == price("qwen3-8b", "-c 512").buffers_on("CUDA0")
    assert moved.buffers_on("CUDA0") + moved.buffers_on("CUDA1") == usual.buffers_on("CUDA0")


def test_the_expert_cache_holds_no_more_than_the_experts_on_the_host():
    def cache(flags):
        return total(price("gpt-oss-20b", f"-c 512 --moe-cache-mib 4096 {flags}"), "moe_cache")

    experts = [
        w.size for name, w in stored_model("gpt-oss-20b").blocks[0].items() if "_exps" in name
    ]
    assert [cache(""), cache("-ncmoe 1"), cache("-cmoe")] == [0, sum(experts), 4096 * MIB]


def test_rocm_has_the_runtime_that_an_mi355x_showed():
    found = price(HYBRID, "-c 32768 -dev ROCm0,ROCm1 -ts 1,1")
    assert found.runtime["ROCm1"] / MIB == pytest.approx(1235, abs=5)


def test_an_integrated_gpu_maps_nothing_and_reads_nothing_lazily():
    found = integrated("-c 512 -dev RPC0,CUDA0")
    assert mib(total(found, "model", "CUDA_Host")) == pytest.approx(644.14 + 27465.95, abs=0.02)
    assert total(found, "model", "CPU_Mapped") == 0


@pytest.mark.parametrize("flags", ["--lazy-mode on", "--load-mode mmap", "-dev MTL0"])
def test_an_integrated_gpu_can_still_leave_a_table_on_disk(flags):
    assert integrated(f"-c 512 {flags}").host_price < 1024 * MIB


def test_rpc_peers_come_before_the_local_card():
    launch = read_flags(["--rpc", "192.0.2.1:50052,192.0.2.2:50052"])[0]
    assert (launch.devices, launch.host_buffer) == (("RPC0", "RPC1", "CUDA0"), "CUDA_Host")


def test_shard_names_a_file_in_another_folder_or_adds_one(tmp_path):
    first, second = write_shards(tmp_path, 2)
    (tmp_path / "other").mkdir()
    moved = second.rename(tmp_path / "other" / second.name)
    table = write_gguf(tmp_path / "table.gguf", "llama", {}, {"extra.weight": ((256, 1024), 0)})
    whole = Model(read_gguf(write_small(tmp_path / "whole.gguf"))).header.weight_bytes
    assert read_gguf(first, [moved, table]).weight_bytes == whole + MIB


@pytest.mark.parametrize(
    ("name", "flags", "prompt_cache_mib", "checkpoints_mib"),
    [
        (HYBRID, "-np 1", 8192, 32 * HYBRID_STATE_MIB),
        (HYBRID, "-cram 65536 -ctxcp 128", 65536, 4 * 128 * HYBRID_STATE_MIB),
        (HYBRID, "-np 1 -ctxcp 1 --spec-type draft-mtp", 8192, HYBRID_STATE_MIB),
        (HYBRID, "-cram 0 -ctxcp 0", 0, 0),
        # 52 windowed layers, of 1,024 tokens that take 8 KiB each.
        ("gemma-3-27b", "-np 2 -ctxcp 3", 8192, 2 * 3 * 52 * 8),
        ("gemma-3-27b", "--swa-full", 8192, 0),
        ("qwen3-8b", "", 8192, 0),
        ("qwen3-8b", "-cram -1", 1152, 0),
    ],
)
def test_the_host_grows_by_its_prompt_cache_and_checkpoints(
    name, flags, prompt_cache_mib, checkpoints_mib
):
    found = price(name, f"-c 8192 {flags}")
    assert found.growth.prompt_cache == prompt_cache_mib * MIB
    grown = (found.host_peak - found.host_price) / MIB
    assert grown == pytest.approx(prompt_cache_mib + checkpoints_mib, rel=1e-4)
