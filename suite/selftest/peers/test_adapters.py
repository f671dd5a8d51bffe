"""The adapters' own work, with plain torch in place of kernels that need a card."""

import sys
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import pytest
import torch

from infercts import AttentionBatch, PageLayout, Scoring
from infercts.backends import load_backend
from infercts.backends.peers import library
from infercts.backends.peers.aiter_ops import flash, indexer
from infercts.backends.peers.flashinfer_ops import attention as flashinfer_attention
from infercts.backends.peers.vllm_ops import indexer_logits as deepgemm
from infercts.backends.plain import indexer_fp8
from infercts.errors import InputError
from infercts.targets import target_named
from suite.attention import test_serving as serving
from suite.common.batching import int32
from suite.common.operation import check
from suite.indexer.case import AS_GIVEN, IndexerCase
from suite.indexer.operations import LOGITS
from suite.naming import named
from suite.selftest.backends.right import Right

pytestmark = pytest.mark.selftest


def paged_attention_v1(out, scratch, q, k, v, **given):
    lengths, table = given["context_lens"], given["block_tables"]
    batch = AttentionBatch(given["cu_query_lens"], lengths, table, 1, given["max_context_len"])
    scoring = Scoring(given["scale"], given["sliding_window"] or None, given["logits_soft_cap"])
    Right().paged_attention(q, k, v, out, batch, scoring, None)


def flash_attn_varlen_func(q, k, v, **given):
    """Each key is a page of its own."""
    starts, longest = given["cu_seqlens_k"], given["max_seqlen_k"]
    table = starts[:-1, None] + torch.arange(longest, device=q.device)
    batch = AttentionBatch(given["cu_seqlens_q"], starts.diff(), table, 0, longest)
    window = given["window_size"][0] + 1 or None
    scoring = Scoring(given["softmax_scale"], window, given["logits_soft_cap"])
    Right().paged_attention(q, k[:, None], v[:, None], given["out"], batch, scoring, None)


def unified_attention(q, k, v, out, **given):
    lengths, table = given["seqused_k"], given["block_table"]
    assert given["cu_seqlens_q"].diff().max() <= given["max_seqlen_q"]
    assert lengths.max() <= given["max_seqlen_k"]
    batch = AttentionBatch(given["cu_seqlens_q"], lengths, table, 0, 0)
    Right().paged_attention(q, k, v, out, batch, Scoring(given["softmax_scale"]), None)


@pytest.fixture
def install_aiter(monkeypatch):
    """Puts a made-up aiter with these functions on a gfx950."""

    def install(*dotted_names):
        for dotted in dotted_names:
            *path, function = dotted.split(".")
            for name in (".".join(path[:end]) for end in range(1, len(path) + 1)):
                monkeypatch.setitem(sys.modules, name, modules.setdefault(name, ModuleType(name)))
            setattr(modules[name], function, globals().get(function, print))

    modules = {}
    card = SimpleNamespace(target=target_named("cdna4"))
    monkeypatch.setattr(library, "detect_card", lambda: card)
    monkeypatch.setattr(library, "os", SimpleNamespace(environ={}))
    library.entry.cache_clear()
    yield install
    library.entry.cache_clear()


@named("requests", {"decode": ((1, 300), (1, 33)), "mixed": ((1, 150), (18, 130), (2, 2))})
@named("scoring", {"plain": {}, "window": {"window": 20}, "softcap": {"softcap": 2.5}})
def test_aiter_fa_gets_the_keys_that_its_queries_see(rig_with, install_aiter, requests, scoring):
    install_aiter(*flash.ADAPTER.calls)
    rig = rig_with("aiter-fa")
    case = serving.BASE.but(requests=requests, pattern="needles", **scoring)
    check(rig, serving.ATTENTION, case)
    assert rig.bound_used > 0


@named(
    "requests",
    {"decode": ((1, 64), (1, 65), (1, 150)), "mixed": ((1, 100), (70, 130), (33, 33), (2, 97))},
)
def test_chunks_become_requests(rig_with, install_aiter, requests):
    """On a kernel that knows nothing of chunks."""
    install_aiter(ATTENTION)
    rig = rig_with("aiter")
    check(rig, serving.ATTENTION, serving.BASE.but(requests=requests, pattern="needles", chunk=32))
    assert rig.bound_used > 0


ATTENTION = "aiter.ops.triton.attention.unified_attention.unified_attention"
MXFP4 = indexer.K_STORE.calls + indexer.Q_QUANTIZE.calls + indexer.LOGITS.calls


def test_aiter_without_mxfp4_still_loads_and_names_the_release(rig_with, install_aiter):
    install_aiter(ATTENTION)
    rig = rig_with("aiter")
    assert list(rig.setup.backend.scopes) == ["paged_attention"]
    with pytest.raises(pytest.skip.Exception, match=r"needs an aiter newer than v0\.1\.20\.post1"):
        rig.require("indexer_logits")


def test_aiter_with_mxfp4_has_the_indexer(install_aiter):
    install_aiter(ATTENTION, *MXFP4)
    loaded = load_backend("aiter")
    assert {"indexer_k_store", "indexer_q_quantize", "indexer_logits"} < loaded.scopes.keys()
    assert not any(name.startswith("indexer") for name in loaded.why_left_out)


def test_broken_module_is_an_error_and_not_a_narrower_scope(install_aiter, tmp_path):
    install_aiter(ATTENTION, *MXFP4[:2])
    (tmp_path / "pa_mqa_logits_mxfp4.py").write_text("import absent_library")
    sys.modules["aiter.ops.triton.attention"].__path__ = [str(tmp_path)]
    with pytest.raises(InputError, match="absent_library"):
        load_backend("aiter")


def _logits(q, weights, keys, scales):
    return (weights[:, None] @ (q.float() @ keys.float().T).relu())[:, 0] * scales


def _keys(cache, pages, count):
    entry = torch.arange(count)
    places = indexer_fp8.offsets(cache, PageLayout("natural", 0, "e4m3fn"), entry % cache.shape[1])
    return [cache.flatten(1)[pages[entry // cache.shape[1], None].long(), at] for at in places]


def fp8_fp4_paged_mqa_logits(q, cache, weights, ends, table, schedule, width):
    out = torch.full((len(weights), width), torch.nan)
    for row, end in enumerate(ends.flatten().tolist()):
        keys, scales = _keys(cache[:, :, 0], table[row // ends.shape[1]], end)
        keys, scales = keys.view(q[0].dtype), scales.view(torch.float32)[:, 0]
        out[row, :end] = _logits(q[0].flatten(0, 1)[row, None], weights[row, None], keys, scales)
    return out


def cp_gather_indexer_k_quant_cache(cache, keys, scales, table, starts):
    for pages, (first, last) in zip(table, pairwise(starts.tolist()), strict=True):
        keys.view(torch.uint8)[first:last], scales[first:last] = _keys(cache, pages, last - first)


def fp8_fp4_mqa_logits(q, keys, weights, firsts, ends, width):
    whole, out = _logits(q[0], weights, *keys), torch.full((len(weights), width), torch.nan)
    for row, (first, end) in enumerate(zip(firsts.tolist(), ends.tolist(), strict=True)):
        out[row, : end - first] = whole[row, first:end]
    return out


@pytest.mark.parametrize("ratio", [1, 2])
@named(
    "fields",
    {
        "alike": {"requests": ((2, 130), (2, 65)), "off": AS_GIVEN},
        "ragged": {"requests": ((2, 70), (1, 128), (5, 66))},
        "mixed": {"requests": ((1, 70), (13, 70), (10, 135))},
    },
)
def test_deepgemm_gets_each_rows_keys(rig_with, monkeypatch, fields, ratio):
    entries = globals() | {"native_next_n_supported": bool}
    entries["get_paged_mqa_logits_metadata"] = lambda ends, *_: ends
    monkeypatch.setattr(deepgemm, "entry", lambda name: entries[name.rpartition(".")[2]])
    rig = rig_with("torch")
    rig.backend = deepgemm
    rig.setup.backend.scopes[LOGITS.name] = deepgemm.ADAPTER.scope
    if rig.machine.card:
        pytest.skip("its stand-ins work on the host")
    check(rig, LOGITS, IndexerCase(**fields).at_ratio(ratio))
    assert rig.bound_used > 0


@pytest.mark.parametrize(
    ("decode_rows", "want"),
    [
        (0, ([0, 2, 2, 3], [7, 3, 5], [1, 16, 16])),
        (4, ([0, 2, 3, 3, 3], [7, 3, 5], [1, 16, 16, 16])),
    ],
    ids=["prefill", "decode"],
)
def test_flashinfer_gets_no_pages_for_a_request_without_rows(decode_rows, want):
    table = int32([[7, 3, 0], [9, 0, 0], [5, 0, 0]])
    batch = AttentionBatch(int32([0, 1, 1, 2]), int32([17, 4, 16]), table, 1, 17)
    lists = flashinfer_attention._page_lists(batch, 16, decode_rows)
    assert tuple(part.tolist() for part in lists) == want
    assert {part.dtype for part in lists} == {torch.int32}
