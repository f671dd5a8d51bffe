"""The adapters against the real Python packages of vLLM, FlashInfer and aiter, with no card.

INFERCTS_PEERS names a folder that holds them. docs/peers.md says how to fill it.
"""

import ast
import inspect
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from infercts import AttentionBatch, Experts, Glu, Planning, Scoring
from infercts.backends import load_backend
from infercts.backends.peers.aiter_ops import attention as aiter_attention
from infercts.backends.peers.aiter_ops import flash as aiter_flash
from infercts.backends.peers.flashinfer_ops import attention as flashinfer_attention
from infercts.backends.peers.flashinfer_ops import moe as flashinfer_moe
from infercts.backends.peers.library import entry
from infercts.backends.peers.vllm_ops import flash, layers, rocm
from infercts.protocol import IndexerBatch, IndexerQueries, PageLayout, Selection
from infercts.targets import target_named
from infercts.targets.detect import VISIBILITY_VARIABLES
from suite.common.batching import int32
from suite.naming import named
from suite.selftest.peers.stand_ins import PEERS_VARIABLE, stand_in_for
from suite.selftest.workers.machines import MACHINES

FOLDER = os.environ.get(PEERS_VARIABLE)
pytestmark = [
    pytest.mark.selftest,
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER, reason=f"{PEERS_VARIABLE} is not set"),
]
MXFP4 = "vllm.v1.attention.ops.rocm_paged_mxfp4_indexer"


def _run_on(machine, with_aiter, function):
    double = MACHINES[machine]
    stand_in_for(target_named(double.target).arch, with_aiter)
    double.install(pytest.MonkeyPatch())
    with patch("socket.socket.connect", side_effect=SystemExit("it tried the network")):
        return function()


@pytest.fixture
def on_double(monkeypatch, tmp_path):
    """Calls a function in a new process, on that machine."""
    for cache in "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT":
        monkeypatch.setenv(cache, str(tmp_path))
    for variable in "TRITON_INTERPRET", *VISIBILITY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)

    def call(machine, function, with_aiter=False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_run_on, machine, with_aiter, function).result()

    return call


def describe_default():
    loaded = load_backend("vllm-default")
    chosen = loaded.entry_points["paged_attention"][0].rpartition(".")[2]
    return chosen, loaded.scopes, loaded.why_left_out


ON_SM12 = {
    "fp8-cache": "vLLM serves fp8-cache with FLASHINFER, which --backend flashinfer tests",
    "sinks": "vLLM serves sinks with FLASHINFER, in a way that no backend tests",
}
ON_CDNA = {"sinks": "vLLM serves sinks with TRITON_ATTN, which --backend vllm tests"}


@pytest.mark.parametrize("machine", MACHINES)
def test_default_is_what_vllm_chooses(on_double, machine):
    chosen, scopes, reasons = on_double(machine, describe_default)
    gfx = MACHINES[machine].gfx
    if gfx == "gfx950":
        assert "indexer_layer" not in scopes
        assert "needs an aiter newer than" in reasons.pop("indexer_layer")
    assert "mxfp4-cache" in scopes["indexer_k_store"].without
    assert chosen == ("RocmAttentionBackend" if gfx else "FlashAttentionBackend")
    assert reasons == (ON_CDNA if gfx else ON_SM12)
    assert set(reasons) <= set(scopes["paged_attention"].without)


def test_default_follows_the_aiter_that_is_installed(on_double, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    chosen, scopes, reasons = on_double("mi355x", describe_default, with_aiter=True)
    assert (chosen, "indexer_layer" in scopes) == ("RocmAttentionBackend", True)
    assert list(reasons) == ["sinks"]
    assert "ROCM_AITER_FA" in reasons["sinks"]


def host_planning():
    return Planning(target_named("cdna4"), lambda shape, dtype: torch.zeros(shape, dtype=dtype))


def attend(adapter, new_tokens, **scoring):
    """One step of two requests. Its results are not looked at."""
    q, cache = torch.zeros(2 * new_tokens, 4, 128).bfloat16(), torch.zeros(4, 16, 2, 128).bfloat16()
    caches = adapter.packer(cache, cache) if adapter.packer else (cache, cache)
    starts, table = int32([0, new_tokens, 2 * new_tokens]), int32([[0, 1], [2, 3]])
    rest = AttentionBatch(starts, int32([20, 9]), table, new_tokens, 32), Scoring(0.1, **scoring)
    step = adapter.planner and adapter.planner(q, *caches, *rest, host_planning())
    adapter.function(q, *caches, torch.empty_like(q), *rest, step)


def call_rocm_attention():
    """The real launcher runs, down to its two kernels."""
    launcher = rocm.ADAPTER.calls[0].rpartition(".")[0]
    with (
        patch("vllm._custom_ops.paged_attention_rocm", autospec=True) as decode,
        patch(f"{launcher}.context_attention_fwd", autospec=True) as prefill,
    ):
        attend(rocm.ADAPTER, 1)
        attend(rocm.ADAPTER, 5)
    return decode.call_count, prefill.call_count


def test_rocm_attention_reaches_the_hip_kernel(on_double):
    assert on_double("mi355x", call_rocm_attention) == (2, 1)


def test_rocm_attention_is_right_under_the_interpreter(shell, pytestconfig):
    cases = "test_fast_paths_for_plain_input and plain-mixed or test_scoring and fp8 and one-pass"
    options = "--backend=suite.selftest.peers.rocm_interpreted", "-k", cases, "suite/attention"
    finished = shell("pytest", "-p", "no:cacheprovider", *options, cwd=pytestconfig.rootpath)
    assert finished.returncode == 0, finished.stdout
    assert "2 of 2 cases passed" in finished.stdout


def test_fp8_indexer_writers_are_right_under_the_interpreter(shell, pytestconfig):
    cases = "test_key_layout and natural or test_queries and least-scale"
    options = "--backend=suite.selftest.peers.writers_interpreted", "-k", cases, "suite/indexer"
    finished = shell("pytest", "-p", "no:cacheprovider", *options, cwd=pytestconfig.rootpath)
    assert finished.returncode == 0, finished.stdout
    assert "6 of 6 cases passed" in finished.stdout


def call_sm12_attention():
    with ExitStack() as stack:
        kinds = [
            stack.enter_context(patch(n, autospec=True)) for n in flashinfer_attention.ADAPTER.calls
        ]
        adapter = flash.adapter(sinks=False)
        entry.cache_clear()
        fa2 = stack.enter_context(patch(adapter.calls[0], autospec=True))
        stack.enter_context(patch("torch.cuda.is_current_stream_capturing", bool))
        properties = torch.cuda.get_device_properties(0)
        stack.enter_context(patch("torch.cuda.get_device_properties", lambda _: properties))
        for new_tokens in 1, 5:
            attend(flashinfer_attention.ADAPTER, new_tokens, k_descale=torch.ones(()))
            attend(adapter, new_tokens)
    # The decode wrapper's `plan` takes any keywords, and passes them on.
    entry.cache_clear()
    planned = kinds[0].return_value.plan.call_args
    inspect.signature(entry(flashinfer_attention.ADAPTER.calls[0])._plan_impl).bind(
        None, *planned.args, **planned.kwargs
    )
    runs = [kind.return_value.run.call_count for kind in kinds]
    return runs, fa2.call_args.kwargs["fa_version"]


def test_sm12_calls_fit_the_signatures(on_double):
    assert on_double("rtx5080", call_sm12_attention) == ([1, 1], 2)


def call_flashinfer_experts():
    adapter, x = flashinfer_moe.experts_adapter(target_named("sm120")), torch.zeros(1, 16)
    layer = Experts(torch.zeros(1, 32, 16), torch.zeros(1, 16, 16), glu=Glu(1.702, 1.0, 7.0))
    with patch(adapter.calls[0], autospec=True) as fused, patch(adapter.calls[1], autospec=True):
        adapter.function(x, adapter.packer(replace(layer, expert_map=int32([-1, 0]))), x, x, x)
    return fused.call_args.kwargs["ep_rank"]


def test_flashinfer_experts_fit_the_signature(on_double):
    assert on_double("rtx5080", call_flashinfer_experts) == 1


def call_indexer_layers():
    """vLLM's planners run. Gives whether a second source would find the first one's candidates."""
    backend, rows = load_backend("vllm").implementation, 5
    values, scales = (torch.zeros(rows, 32, size, dtype=torch.uint8) for size in (64, 4))
    queries, layout = (
        IndexerQueries(values, scales, torch.ones(rows, 32)),
        PageLayout("preshuffled", 32),
    )
    cache, out = torch.zeros(8, 64, 68, dtype=torch.uint8), int32([[0] * 512] * rows)
    table, ends = int32([[0, 1, 2, 3], [4, 5, 6, 7]]), int32([200, 197, 198, 199, 200])
    batch = IndexerBatch(int32([0, 1, rows]), int32([200, 200]), table, ends, 1, 1, 4, 200)
    selection, planning = Selection(512, int32([[0] * 4] * rows)), host_planning()
    quantized = (values, scales.view(torch.int32)[..., 0]), queries.weights
    with ExitStack() as stack:
        answers = dict.fromkeys(layers.ADAPTER.calls) | {
            f"{MXFP4}.rocm_mxfp4_decode_schedule_words": 8,
            f"{MXFP4}.build_rocm_mxfp4_decode_schedule": None,
            f"{MXFP4}.rocm_mxfp4_indexer_k_store": None,
            f"{MXFP4}.rocm_mxfp4_indexer_q_quant": quantized,
        }
        for name, answer in answers.items():
            stack.enter_context(patch(name, autospec=True, return_value=answer))
        entry.cache_clear()
        backend.indexer_k_store(None, None, None, None, 1e-6, cache, layout, None, 1)
        backend.indexer_q_quantize(None, None, None, None, 1.0, queries)
        step = backend.plan_indexer(queries, cache, layout, batch, selection, planning)
        caches = [(step, "decode_gather"), *((launch, "pool") for launch in step.gather_launches)]
        assert [getattr(*cached) for cached in caches] == [None, None]
        for role in "dense", "consumer", "source":
            for cached in caches:
                setattr(*cached, "resolved by a consumer")
            backend.indexer_layer(queries, cache, layout, out, batch, selection, role, step)
    return [getattr(*cached) for cached in caches]


def test_second_source_makes_vllm_resolve_its_candidates_anew(on_double):
    assert on_double("mi355x", call_indexer_layers, with_aiter=True) == [None, None]


def signature_in_source(dotted):
    """Read from the source, since aiter cannot be imported without ROCm."""
    *module, name = dotted.split(".")
    path = Path(FOLDER, *module).with_suffix(".py")
    if not Path(FOLDER, module[0]).exists():
        pytest.skip(f"{PEERS_VARIABLE} holds no {module[0]}")
    path = path if path.exists() else Path(FOLDER, *module, "__init__.py")
    (node,) = (n for n in ast.parse(path.read_text()).body if getattr(n, "name", None) == name)
    names, optional = [argument.arg for argument in node.args.args], len(node.args.defaults)
    defaults = [inspect.Parameter.empty] * (len(names) - optional) + [None] * optional
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(n, kind, default=d) for n, d in zip(names, defaults, strict=True)]
    )


@named("module", {"aiter": aiter_attention, "aiter-fa": aiter_flash})
def test_aiter_calls_fit_the_signatures(monkeypatch, module):
    called = set()
    monkeypatch.setattr(module, "entry", lambda n: called.add(n) or signature_in_source(n).bind)
    for new_tokens in 1, 5:
        attend(module.ADAPTER, new_tokens)
    assert called == set(module.ADAPTER.calls)
