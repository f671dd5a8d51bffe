"""`infercts record` with the llama-server on the PATH, whatever its build and backend."""

import shlex
import shutil
from collections import Counter

import pytest

from infercts.memory.gguf_reader import read_gguf
from infercts.memory.model import Model
from infercts.memory.units import MIB
from suite.memory import models
from suite.memory.command_line import infercts, json_of
from suite.memory.models import VOCABULARY, price, total, write_small
from suite.memory.recordings import replayed

pytestmark = [
    pytest.mark.memory,
    pytest.mark.advisory,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH"),
]


def record(model, flags):
    """The load, once its caches and output buffer have been held to the estimate."""
    fixture = model.with_suffix(".yaml")
    status, shown, errors = infercts("record", model, "--out", fixture, "--", *flags)
    assert status == 0, shown + errors
    (replay,) = replayed(fixture)
    assert replay.load.outcome == "loaded"
    caches = [row for row in replay.rows if row.kind in ("kv", "output")]
    assert {row.kind for row in caches} == {"kv", "output"}
    for row in caches:
        assert row.estimated == pytest.approx(row.logged, abs=0.05), shown
    logged = Counter()
    for buffer in replay.load.buffers:
        logged[buffer.kind, buffer.buffer] += buffer.mib
    assert all(f"{mib:.2f}" in shown for mib in logged.values() if mib), shown
    return replay.load


@pytest.mark.parametrize(
    "flags",
    ["", "-c 10000 -np 3 -fa off", "-c 4096 -np 2 -kvu -fa on -ctk q8_0 -ctv q4_0"],
    ids=["defaults", "three-streams", "quantized"],
)
def test_a_small_model_takes_what_was_estimated(flags, tmp_path):
    record(write_small(tmp_path / "small.gguf", vocabulary=VOCABULARY), flags.split())


@pytest.mark.parametrize(("architecture", "experts"), [("mistral3", 0), ("smallthinker", 8)])
def test_the_graph_of_an_architecture_with_no_recording(architecture, experts, tmp_path):
    """Builds differ in their flash-attention masks and their logits, so both are kept out."""
    flags, tokens = "-c 16384 -np 2 -fa off -dev none", 320
    metadata = models.small_metadata(experts) | {
        "attention.sliding_window": 512,
        "expert_feed_forward_length": models.INNER,
        "expert_gating_func": 1,
    }
    tensors = models.small_tensors(experts, tokens)
    model = models.write_gguf(tmp_path / "small.gguf", architecture, metadata, tensors, tokens)
    (logged,) = [b.mib for b in record(model, flags.split()).buffers if b.kind == "compute"]
    estimated = total(price(Model(read_gguf(model)), flags), "compute") / MIB
    assert estimated == pytest.approx(logged, rel=0.05)


@pytest.mark.parametrize("intent", ["quality", "balanced", "speed"])
@pytest.mark.parametrize(("experts", "vram"), [(0, 8), (64, 0.8)], ids=["roomy", "spilled"])
def test_a_planned_command_loads(experts, vram, intent, tmp_path):
    model = write_small(tmp_path / "it's small.gguf", experts, VOCABULARY)
    plans = json_of("plan", model, "--vram", vram, "--json")["profiles"]
    (plan,) = [plan for plan in plans if plan["key"] == intent]
    program, option, file, *flags = shlex.split(plan["command"])
    assert (program, option, file) == ("llama-server", "-m", str(model))
    assert (plan["n_cpu_moe"] > 0) == (experts > 0)
    (context,) = record(model, flags).contexts
    assert (context.n_ctx, context.type_k) == (plan["ctx"], plan["cache_type"])
